"""Benchmarks. docs/speed.md has the results and the method."""
