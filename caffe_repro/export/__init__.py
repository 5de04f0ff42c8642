"""ONNX and standalone PyTorch, both made by tracing each layer's one definition."""
