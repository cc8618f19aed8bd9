"""The jobs for speech and images, as gateway and worker both know them."""
