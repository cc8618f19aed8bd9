"""The GPU path, tested and measured by one command. It needs only torch, Triton, transformers, numpy and pytest."""
