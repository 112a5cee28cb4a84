"""The one owner of the verdict: what the inputs hold, and what became of each thing."""
