"""ONNX models and tensor files."""
