"""Writes recordings, from torch, Flax, ONNX Runtime or plain values."""
