"""The wire: REST and worker records, broker settings, and HTTP to the gateway."""
