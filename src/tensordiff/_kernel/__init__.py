"""Arithmetic on arrays that are in memory. Each C loop has a NumPy reference beside its caller."""
