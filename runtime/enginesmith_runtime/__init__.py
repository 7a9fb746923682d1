"""Load a bundle, check shapes and run."""
