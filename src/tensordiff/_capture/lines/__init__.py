"""Finds the line of code at which a torch module or function parts from its reference."""
