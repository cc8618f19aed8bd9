"""Follows jobs to their end, and reads them afterwards."""
