"""Numbers in text: tables, printed tensors, JSON and JSON Lines."""
