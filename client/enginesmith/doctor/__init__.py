"""`enginesmith doctor`: what this machine has, what it can reach, and whether engines really run on it."""
