"""What to do next. Advice never changes a verdict."""
