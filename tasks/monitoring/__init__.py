"""Watches one machine over a series of snapshots. It needs neither torch nor Flower."""
