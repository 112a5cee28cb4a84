"""Plans the pairs of a comparison, measures each once, and judges it."""
