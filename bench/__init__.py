"""Benchmarks and the chaos run. The tests share its process harness."""
