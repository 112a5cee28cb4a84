"""The data that flows through a command: dumps, items, pairs and results."""
