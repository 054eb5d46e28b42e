"""Training jobs: their records and their subprocesses."""
