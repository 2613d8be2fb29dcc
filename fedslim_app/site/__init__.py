"""A site's side of a run: its message handlers, recordings, cache and log."""
