"""What runs and servers log: curves, completions, and the nodes of llama.cpp."""
