"""Renderers. They see result types and nothing else."""
