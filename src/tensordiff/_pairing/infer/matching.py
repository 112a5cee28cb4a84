"""Finds the partners of keys whose names tell little.

The values propose pairs. Then the names overrule them wherever like tensors disagree, so that a
tensor in the wrong place is held against what should be there, and fails.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from tensordiff._pairing.members import Members

from . import names
from .content import are_copies, could_pair, pair_by_content, tensors_in
from .crossed import uncrossed

_MOST_ROLES_OF_A_SHAPE = 200  # that are held against each other by name
_FEWEST_IDS = 16
_NEIGHBOURS_BY_CHANCE = 0.3  # that stay neighbours; sorting as text keeps most


class Matching:
    def __init__(self, expected: Members, actual: Members, known: dict[str, str]) -> None:
        """The two hold the leftovers. `known` gives expected's key for actual's earlier pairs."""
        self._expected, self._actual, self._known = expected, actual, known
        self.partners: dict[str, str] = {}  # for a key of actual, that of expected
        self._holders: dict[str, str] = {}  # the same, the other way round
        self.doubts: dict[str, list[str]] = {}

    def run(self) -> None:
        clear, self.doubts = pair_by_content(self._expected, self._actual)
        for match in clear:
            self._pair(match.actual, match.expected)
        self._among_copies()
        self._by_roles()
        for template in names.role_of, names.family_of:
            self._keep_the_order(template)
        self._by_modules()

    def _pair(self, actual: str, expected: str) -> None:
        """In place of any pair that either was in."""
        self._holders.pop(self.partners.pop(actual, ""), None)
        self.partners.pop(self._holders.pop(expected, ""), None)
        self.partners[actual], self._holders[expected] = expected, actual

    def _among_copies(self) -> None:
        """A tensor that resembles several tied copies takes the one that is named most like it."""
        for key, rivals in self.doubts.items():
            is_actual = key in self._actual
            other = self._expected if is_actual else self._actual
            rivals = [rival for rival in rivals if self._is_free(rival)]
            if self._is_free(key) and len(rivals) > 1 and are_copies([other[r] for r in rivals]):
                best = max(rivals, key=lambda rival: (names.likeness(key, rival), -len(rival)))
                self._pair(*((key, best) if is_actual else (best, key)))

    def _is_free(self, key: str) -> bool:
        return key not in self.partners and key not in self._holders

    def _fit(self, actual: Iterable[str], expected: Iterable[str]) -> bool:
        pairs = zip(actual, expected, strict=True)
        return all(could_pair(self._actual[a], self._expected[e]) for a, e in pairs)

    def _by_template(self, template: names.Template) -> dict[tuple[str, str], list[str]]:
        """The paired keys of actual, by their own template and their partner's."""
        found: dict[tuple[str, str], list[str]] = {}
        for actual, expected in self.partners.items():
            found.setdefault((template(actual), template(expected)), []).append(actual)
        return found

    def _by_roles(self) -> None:
        """What most layers' tensors of a role pair with, all layers' must."""
        in_actual = names.grouped(self._actual, names.role_of)
        in_expected = names.grouped(self._expected, names.role_of)
        votes = self._by_template(names.role_of)
        of_actual = Counter(map(names.role_of, self.partners))
        of_expected = Counter(map(names.role_of, self._holders))
        wholes: dict[str, str] = {}
        taken: set[str] = set()
        uneven: dict[str, str] = {}
        for own, other in sorted(votes, key=lambda two: (-len(votes[two]), -names.likeness(*two))):
            support, keys, theirs = len(votes[own, other]), in_actual[own], in_expected[other]
            if self._are_mere_ids(votes[own, other]):
                continue
            if len(keys) != len(theirs):
                uneven |= self._by_numbers(votes[own, other], keys, theirs)
            elif 2 * support >= max(of_actual[own], of_expected[other]) and self._fit(keys, theirs):
                if own not in wholes and other not in taken:
                    wholes[own] = other
                    taken.add(other)
        for actual, expected in uneven.items():
            self._pair(actual, expected)
        firsts = {in_actual[own][0]: in_expected[other][0] for own, other in wholes.items()}
        for key, partner in self._uncrossed(firsts).items():
            keys, theirs = in_actual[names.role_of(key)], in_expected[names.role_of(partner)]
            for actual, expected in zip(keys, theirs, strict=False):
                self._pair(actual, expected)

    def _by_numbers(
        self, voters: list[str], in_actual: list[str], in_expected: list[str]
    ) -> dict[str, str]:
        """For roles of unequal counts: the pairs that the usual relation of their numbers gives."""
        seen = [(names.place_of(key), names.place_of(self.partners[key])) for key in voters]
        actual_is_finer = len(in_actual) < len(in_expected)
        finer, coarser = (in_actual, in_expected) if actual_is_finer else (in_expected, in_actual)
        seen = seen if actual_is_finer else [(theirs, own) for own, theirs in seen]
        by_place = {names.place_of(key): key for key in coarser}
        # One number that counts through several roles, as in dense_7, follows no layer's number.
        is_a_counter = max(map(len, by_place)) < 2 and len(coarser) > len(finer) + 1
        if is_a_counter or 2 * len(seen) <= len(finer):
            return {}
        if (relation := names.usual_relation(seen)) is None:
            return {}
        found = {}
        for key in finer:
            if other := by_place.get(relation(names.place_of(key))):
                actual, expected = (key, other) if actual_is_finer else (other, key)
                if self._fit([actual], [expected]):
                    found[actual] = expected
        return found

    def _uncrossed(self, partners: dict[str, str]) -> dict[str, str]:
        """`partners` holds the first key of each role. Only those of one shape can be swapped."""
        alike: dict[Hashable, dict[str, str]] = {}
        for key, partner in partners.items():
            alike.setdefault(self._shapes(self._actual, [key]), {})[key] = partner
        return {key: new for each in alike.values() for key, new in uncrossed(each).items()}

    def _keep_the_order(self, template: names.Template) -> None:
        """Layers may be numbered in another way, but not in another order."""
        for voters in self._by_template(template).values():
            keys, theirs = names.in_order(voters), names.in_order(self.partners[a] for a in voters)
            if self._fit(keys, theirs) and not self._are_mere_ids(keys):
                for actual, expected in zip(keys, theirs, strict=True):
                    self._pair(actual, expected)

    def _are_mere_ids(self, in_actual: list[str]) -> bool:
        """Numbers that end their keys, as in `tensor_17`, and follow no order of the other's."""
        keys = names.in_order(in_actual)
        theirs = [self.partners[key] for key in keys]
        if len(keys) < _FEWEST_IDS or not (keys[-1][-1].isdigit() or theirs[-1][-1].isdigit()):
            return False
        ranks = {key: rank for rank, key in enumerate(names.in_order(theirs))}
        gaps = [abs(ranks[second] - ranks[first]) for first, second in itertools.pairwise(theirs)]
        return gaps.count(1) < _NEIGHBOURS_BY_CHANCE * len(gaps)

    def _by_modules(self) -> None:
        """A module's tensors go where its largest does: so do its counters and constants."""
        sizes = {key: tensor.size for key, tensor in tensors_in(self._actual).items()}
        modules: dict[str, str] = {}
        # Of those of one size, a weight is the surest. The earlier pairs are surer still.
        by_sureness = sorted(
            self.partners, key=lambda key: (sizes.get(key, 0), names.parameter_of(key) == "weight")
        )
        for actual, expected in (
            *((a, self.partners[a]) for a in by_sureness),
            *self._known.items(),
        ):
            modules[_module_of(actual)] = _module_of(expected)
        counts, in_expected = Counter(modules.values()), _by_module(self._expected)
        for module, keys in _by_module(self._actual).items():
            if module and modules.get(module) and counts[modules[module]] == 1:
                self._within_a_module(keys, in_expected.get(modules[module], []))

    def _within_a_module(self, in_actual: list[str], in_expected: list[str]) -> None:
        own, theirs = (names.grouped(keys, names.parameter_of) for keys in (in_actual, in_expected))
        for parameter in own.keys() & theirs.keys():
            if len(own[parameter]) == len(theirs[parameter]) == 1:
                if self._fit(own[parameter], theirs[parameter]):
                    self._pair(*own[parameter], *theirs[parameter])
        self._pair_the_last(in_actual, in_expected)

    def pair_the_last(self) -> None:
        self._pair_the_last(self._actual, self._expected)

    def _pair_the_last(self, in_actual: Iterable[str], in_expected: Iterable[str]) -> None:
        """Holds like tensors against each other, where as many are left on both sides."""
        for kind_of in self._shapes, self._sizes:
            own = _left_by_kind(self._actual, in_actual, self.partners, kind_of)
            theirs = _left_by_kind(self._expected, in_expected, self._holders, kind_of)
            for kind in own.keys() & theirs.keys():
                for actual, expected in _roles_by_likeness(own[kind], theirs[kind]):
                    self._pair(actual, expected)

    @staticmethod
    def _shapes(members: Members, keys: list[str]) -> Hashable:
        tensors = tensors_in({key: members[key] for key in keys})
        return tuple(tuple(sorted(tensor.shape)) for tensor in tensors.values())

    @staticmethod
    def _sizes(members: Members, keys: list[str]) -> Hashable:
        tensors = tensors_in({key: members[key] for key in keys})
        return tuple(math.prod(tensor.shape) for tensor in tensors.values())


def _module_of(key: str) -> str:
    return names.module_and_parameter(key)[0]


def _by_module(members: Members) -> dict[str, list[str]]:
    return names.grouped(members, _module_of)


def _left_by_kind(
    members: Members,
    keys: Iterable[str],
    paired: dict[str, str],
    kind_of: Callable[[Members, list[str]], Hashable],
) -> dict[Hashable, list[list[str]]]:
    """The unpaired tensors of each role, by the shapes or sizes that they have."""
    left = tensors_in({key: members[key] for key in keys if key not in paired})
    kinds: dict[Hashable, list[list[str]]] = {}
    for role in names.grouped(left, names.role_of).values():
        kinds.setdefault(kind_of(members, role), []).append(role)
    return kinds


def _roles_by_likeness(own: list[list[str]], theirs: list[list[str]]) -> Iterable[tuple[str, str]]:
    """The most alike first. Where names do not tell, it is their order that does."""
    if len(own) != len(theirs) or len(own) > _MOST_ROLES_OF_A_SHAPE:
        return
    choices = [(a, e) for a in range(len(own)) for e in range(len(theirs))]
    choices.sort(key=lambda choice: -names.likeness(own[choice[0]][0], theirs[choice[1]][0]))
    used_own, used_theirs = set(), set()
    for a, e in choices:
        if a not in used_own and e not in used_theirs:
            used_own.add(a)
            used_theirs.add(e)
            yield from zip(own[a], theirs[e], strict=True)
