"""Checks recordings before training, for `data check`."""
