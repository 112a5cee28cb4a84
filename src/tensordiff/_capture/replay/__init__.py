"""Runs a torch model on another run's values, so that each module is judged alone."""
