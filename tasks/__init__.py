"""Diagnosis: data, models, training, evaluation and export. Knows no Flower message."""

DEFAULT_WINDOW = 2048  # here, so that the command line can show it without loading the settings
