"""HTTP to the gateway, as both the client and the worker speak it."""
