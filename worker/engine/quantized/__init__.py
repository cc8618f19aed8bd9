"""Weights of 2 to 8 bits in one block-scaled format, which the CPU kernels and the Triton kernels both multiply."""
