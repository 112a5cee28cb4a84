"""A key with what each side holds under it."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._base.records import NamedTuple
from tensordiff._options.options import Policy
from tensordiff._outcome.codes import Code
from tensordiff._tensor.tensor import Tensor

from .calls import Call
from .dump import Item
from .results import Finding


class RankMap(NamedTuple):
    """For a tensor joined from shards: which of `ranks` each element came from."""

    side: str
    ranks: tuple[str, ...]
    numbers: Tensor


class Reason(NamedTuple):
    """Why some pairs are not judged."""

    code: Code
    text: str


class Pair(NamedTuple):
    key: str
    expected: Item | None
    actual: Item | None
    policy: Policy
    notes: tuple[Finding, ...] = ()
    has_own_tolerance: bool = False  # from a rule
    may_be_rescaled: bool = False  # by a rule
    # When present, each of these is judged in place of the pair, and the worst stands for all.
    by_rank: tuple[tuple[str, Pair], ...] = ()
    rank_maps: tuple[RankMap, ...] = ()
    # How many of each side's stored elements it judges, where that is not simply its size.
    stands_for: tuple[float, float] | None = None
    is_required: bool = False  # a trace that lacks it has diverged there
    is_optional: bool = False  # the mode expects such values on one side only
    is_explained: bool = False  # its notes give the whole cause
    set_aside: Reason | None = None  # by the mode, which has found that it tells nothing

    is_calibrated: bool = False  # by a rule
    picked: Tensor | None = None  # where tokens were lined up, the places of expected's elements

    def as_required(self) -> Pair:
        policy = self.policy._replace(allow_missing=False)
        return self._replace(is_required=True, is_optional=False, policy=policy)

    def call_of(self, item: Item) -> Call | None:
        """As the recording has it, unless the key has been changed."""
        return item.call if item.call and item.key.endswith(self.key) else Call.of_key(self.key)

    @property
    def call(self) -> Call | None:
        return self.call_of(self.items[0])

    @property
    def items(self) -> list[Item]:
        return [item for item in (self.expected, self.actual) if item]

    @property
    def copies(self) -> Sequence[Pair]:
        """What is judged in its place: one pair for each rank, or else itself."""
        return [copy for _, copy in self.by_rank] if self.by_rank else (self,)

    @property
    def is_allowed_alone(self) -> bool:
        """Whether the user lets it be on one side only."""
        return self.policy.allow_missing if self.expected else self.policy.allow_unexpected

    @property
    def has_fingerprint(self) -> bool:
        tensors = self.tensors
        return tensors is not None and (tensors[0].is_fingerprint or tensors[1].is_fingerprint)

    @property
    def is_rescaled(self) -> bool:
        """Whether the `rescaled` rule has found factors in it, and has undone them."""
        return any(step.kind == "rescaled" for item in self.items for step in item.transforms)

    @property
    def names(self) -> set[str]:
        return {self.key, *(item.key for item in self.items)}

    @property
    def tensors(self) -> tuple[Tensor, Tensor] | None:
        if self.expected is None or self.actual is None:
            return None
        expected, actual = self.expected.leaf, self.actual.leaf
        if isinstance(expected, Tensor) and isinstance(actual, Tensor):
            return expected, actual
        return None
