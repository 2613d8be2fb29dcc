"""Fixed features. The same code runs on NumPy arrays and is traced into ONNX graphs."""
