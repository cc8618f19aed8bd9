"""FastChat's worker and controller routes."""
