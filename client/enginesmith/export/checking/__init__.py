"""Checking an exported graph against its source model across the range."""
