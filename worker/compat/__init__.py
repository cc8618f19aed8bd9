"""What a worker does only for FastChat's clients and LocalAI's model files."""
