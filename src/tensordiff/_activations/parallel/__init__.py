"""Gives a run that was split over ranks or micro-batches as one process and one batch.

`parts` finds each value's pieces, `choice` picks one of the `ways` to join them, `batches` adds
what a split batch needs, and `run` makes the new dump.
"""
