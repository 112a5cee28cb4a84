"""Gathers the pieces that ranks hold, and makes whole tensors of them."""
