"""Manifests and directory layouts, which say what each recording is."""
