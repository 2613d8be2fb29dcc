"""Writes models as ONNX files, and measures their cost."""
