"""The SQL database, which is the only record of jobs, workers, tokens and stored files."""
