"""Child processes, fetched programs, background tasks and text files."""
