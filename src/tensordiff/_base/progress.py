"""How long work tells how far it has come."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # elements done, and in all


def no_progress(done: int, total: int) -> None:
    pass
