"""The one part of the client that imports the gateway and the worker, to run them on this machine."""
