"""Runs that are judged from end to end: plain functions, backward passes and compiled code."""
