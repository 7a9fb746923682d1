"""Workers: which are live, which gets a build, and what happens when one is lost."""
