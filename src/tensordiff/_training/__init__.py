"""Checkpoints as trainers leave them: per-rank files, and adapters."""
