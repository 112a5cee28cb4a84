"""The one place that asks which kind of comparison this is."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from tensordiff._base.errors import TensorDiffError
from tensordiff._model.dump import Holds
from tensordiff._pairing.request import Request

from .weights import Means, Mode


@contextmanager
def mode_for(request: Request, means: Means) -> Iterator[Mode]:
    with closing(_kind_for(request)(request, means)) as mode:
        yield mode


def _kind_for(request: Request) -> type[Mode]:
    options = request.options
    if any(dump.holds is not Holds.TENSORS for dump in request.dumps):
        if kind := _kind_for_logged_numbers(request):
            return kind
    if not options.trace:
        if options.precision:
            raise TensorDiffError("--precision needs --trace")
        return Mode
    from .activations import Aligned, Traces
    from .replays import Replays

    if request.expected.replay and not request.actual.replay:
        return Replays
    # With --shards, --auto-pair pairs as it does for weights.
    return Aligned if options.align or (options.auto_pair and not options.shards) else Traces


def _kind_for_logged_numbers(request: Request) -> type[Mode] | None:
    """Against anything else, they are tensors like any other."""
    holds, options = {dump.holds for dump in request.dumps}, request.options
    plain = next((dump for dump in request.dumps if dump.holds is Holds.TENSORS), None)
    if options.structure_only or (plain and any(each.is_fingerprint for each in plain.tensors)):
        return None
    if holds == {Holds.CURVES} and not (options.trace or options.precision or options.gated):
        from .curves import Curves

        return Curves
    if Holds.COMPLETIONS in holds:
        from .completions import Completions
        from .served_logits import ServedLogits, logits_in

        if plain and logits_in(plain, options):
            return ServedLogits
        return Completions if len(holds) == 1 else None
    is_a_run = plain is None or options.trace or any(each.call for each in plain.items.values())
    if holds - {Holds.TENSORS} == {Holds.NODES} and is_a_run and not options.gated:
        from .node_logs import NodeLogs

        return NodeLogs
    return None
