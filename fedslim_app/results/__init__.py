"""A run's directory, its events, and its result as text."""
