"""The Triton kernels. Each has a plain function beside it that checks its tensors and launches it."""
