"""Files named by their SHA-256: the stores that hold them, and the service that checks them."""
