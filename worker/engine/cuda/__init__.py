"""The GPU fast path: Triton kernels, replayed as CUDA graphs. Triton's interpreter runs the same kernels on a CPU."""
