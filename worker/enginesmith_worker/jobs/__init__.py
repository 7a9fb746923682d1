"""What a worker does for each kind of job, in a child process."""
