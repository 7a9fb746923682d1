"""The worker: claims builds, runs each in a child process and returns bundles."""
