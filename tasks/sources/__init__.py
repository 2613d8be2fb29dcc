"""Turns a scenario or a user's recordings into each site's clips."""
