"""Files, byte sizes, environment variables, optional imports, logs, timers and child processes."""
