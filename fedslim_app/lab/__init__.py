"""Deployment: one server and its sites, each on a separate machine."""
