"""Putting a finished bundle to work: `run`, `compare` and `export triton`."""
