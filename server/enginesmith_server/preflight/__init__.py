"""Reading a submitted model for its ranges, its support and its memory estimate, without loading its weights."""
