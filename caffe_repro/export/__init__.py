"""Nets as ONNX and as standalone PyTorch source."""
