"""LocalAI's model files and their Go templates."""
