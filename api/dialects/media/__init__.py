"""OpenAI's and LocalAI's routes for speech and images."""
