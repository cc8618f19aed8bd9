"""Real processes on loopback, and ways to hurt them."""
