"""Claims jobs, runs them and commits their chunks."""
