"""`verify`: score a bundle against its reference, and report on it."""
