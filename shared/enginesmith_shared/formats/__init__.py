"""Stored files: the stamp, samples, references and bundles, and the records inside them."""
