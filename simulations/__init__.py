"""Engines, studies and benchmarks."""
