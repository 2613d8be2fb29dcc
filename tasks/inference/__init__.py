"""Diagnoses recordings with an exported model, without torch or Flower."""
