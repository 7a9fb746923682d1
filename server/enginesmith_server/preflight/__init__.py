"""Reading a submitted model for its ranges and its memory estimate, without loading its weights."""
