"""A few hundred numbers that stand in for a tensor, and that join as its pieces do."""
