"""Other projects' names and layouts, as tables."""
