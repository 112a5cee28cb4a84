"""Code under torch.compile: its real results, and the place of a fault in it."""
