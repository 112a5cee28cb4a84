"""Builds a dump from the contents of its files."""
