"""What is particular to activations: tokens, rounding noise, alignment and blame."""
