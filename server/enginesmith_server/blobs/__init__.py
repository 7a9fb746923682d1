"""Files named by their SHA-256: the stores that hold them, and the vault that keeps them true to their names."""
