"""Lazy arrays: element types, byte sources, tensors and views."""
