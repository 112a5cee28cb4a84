"""What the user's selection and rules say of the things beside the weights."""

from __future__ import annotations

from tensordiff._base import keys
from tensordiff._base.glob_index import GlobIndex
from tensordiff._options.options import Policy
from tensordiff._pairing.pairs import RuleBook
from tensordiff._pairing.request import Request


class Choices:
    """A thing has several names: its file, and in a JSON file `FILE/KEY` for each key above it."""

    def __init__(self, request: Request) -> None:
        self.options, self._book = request.options, RuleBook(request.rules)
        self._include, self._exclude = (
            GlobIndex(self.options.include),
            GlobIndex(self.options.exclude),
        )

    def is_excluded(self, *names: str) -> bool:
        rules = self._book.matching(set(names))
        ignored = [rule.fields["ignore"] for rule in rules if "ignore" in rule.fields]
        return bool(self._exclude.matching(names) or (ignored and ignored[-1]))

    def is_selected(self, *names: str) -> bool:
        """For what is no tensor."""
        return not self.options.tensors_only and self.is_selected_key(*names)

    def is_selected_key(self, *names: str) -> bool:
        options = self.options
        if self.is_excluded(*names):
            return False
        branches = [attribute.rstrip("/") for attribute in options.attributes]
        is_below = any(keys.is_below(name, branch) for name in names for branch in branches)
        is_included = bool(self._include.matching(names))
        return (is_below or not branches) and (is_included or not options.include)

    def policy_by_rules(self, *names: str) -> Policy:
        """The flags that allow absent keys or widen a tolerance are for entries alone."""
        policy = Policy()
        for rule in self._book.matching(set(names)):
            policy = policy.overruled(rule.fields)
        return policy

    def allows_absence(self, side: str, *names: str) -> bool:
        """Whether a rule lets that side lack it."""
        policy = self.policy_by_rules(*names)
        return policy.allow_missing if side == "actual" else policy.allow_unexpected
