"""Quantised layers and models, calibration and ONNX."""
