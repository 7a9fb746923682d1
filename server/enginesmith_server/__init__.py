"""The gateway: REST API, job store, blob store and dashboard."""
