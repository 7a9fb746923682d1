"""The client of the compile service."""
