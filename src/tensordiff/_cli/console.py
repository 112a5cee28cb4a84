"""Standard output and error. rich is imported only for a terminal."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._reports.text import Line, as_text, safe

_QUIET_SECONDS = 0.5
_AS_ASCII = str.maketrans("├└│░█▁▂▃▄▅▆▇", "|`|.#.:-=+*%")


def width() -> int:
    if not sys.stdout.isatty():
        return 80
    import shutil

    return min(max(shutil.get_terminal_size().columns, 60), 120)


def complain(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"tensordiff: {safe(text)}", file=sys.stderr, flush=True)


def write(data: bytes) -> None:
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError as error:
        # Or Python tries again at exit, and exits 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # `| head` has seen enough; the verdict stands
            raise TensorDiffError(f"cannot write the report: {cause_of(error)}") from None


def show(lines: Sequence[Line]) -> None:
    coloured = sys.stdout.isatty() or os.environ.get("FORCE_COLOR")
    text = _painted(lines) if coloured and not os.environ.get("NO_COLOR") else as_text(lines)
    encoding = sys.stdout.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(_AS_ASCII)
    write(text.encode(encoding, "backslashreplace"))


def _painted(lines: Sequence[Line]) -> str:
    from rich.style import Style

    # Styles are applied to finished text, so nothing in a key is ever read as markup.
    return "".join(
        Style.parse(line.style or "none").render(safe(line.text).rstrip()) + "\n" for line in lines
    )


@contextlib.contextmanager
def progress_bar(title: str, wanted: bool = True) -> Iterator[Callable[[int, int], None]]:
    """A bar on stderr, if that is a terminal and the work takes a while."""
    start, shown = time.monotonic(), wanted and sys.stderr.isatty()
    bar: Any = None

    def update(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and shown and time.monotonic() - start > _QUIET_SECONDS:
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            bar.add_task(title)
            bar.start()
        if bar is not None:
            bar.update(0, completed=done, total=total)

    try:
        yield update
    finally:
        if bar is not None:
            bar.stop()
