"""Two series of a training run: at which step they part, and how."""
