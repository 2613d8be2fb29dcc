"""Comparisons of several methods over several seeds. The TOML files here are the built-in ones."""
