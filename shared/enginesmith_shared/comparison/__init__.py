"""How two bundles differ. The command and the gateway give the same record."""
