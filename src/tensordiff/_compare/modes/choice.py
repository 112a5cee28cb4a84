"""The one place that asks which kind of comparison this is."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from tensordiff._pairing.request import Request

from .weights import Means, Mode


@contextmanager
def mode_for(request: Request, means: Means) -> Iterator[Mode]:
    with closing(_kind_for(request)(request, means)) as mode:
        yield mode


def _kind_for(request: Request) -> type[Mode]:
    options = request.options
    if not options.trace:
        return Mode
    from .activations import Aligned, Traces
    from .replays import Replays

    if request.expected.replay and not request.actual.replay:
        return Replays
    # With --shards, --auto-pair pairs as it does for weights.
    return Aligned if options.align or (options.auto_pair and not options.shards) else Traces
