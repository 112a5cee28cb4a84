"""Runs the user's models, to record their values or to replay another run's."""
