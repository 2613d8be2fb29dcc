"""Timings and scores. Each benchmark is a command: `python -m simulations.benchmarks.NAME --help`."""
