"""The CPU fast path: kernels built for this processor on first use, and the models that run on them."""
