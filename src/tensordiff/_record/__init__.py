"""Writes recordings: from torch hooks, from ONNX Runtime, and one value at a time."""
