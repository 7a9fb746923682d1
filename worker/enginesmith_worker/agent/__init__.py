"""The part of a worker that talks to the gateway: announcing, claiming, leases and transfers."""
