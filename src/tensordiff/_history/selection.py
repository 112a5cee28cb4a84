"""--include, --exclude and their like, over all checkpoints of a run."""

from __future__ import annotations

from tensordiff._model.dump import Dump, Item, UnreadableFile
from tensordiff._options.options import Selecting
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.members import Match, Member
from tensordiff._pairing.select import Selector


class Selection:
    """A glob has to match in one checkpoint only: an optimizer's file lacks the model's keys."""

    def __init__(self, options: Selecting) -> None:
        self._selector = Selector(options)
        self._seen = Dump("the run")  # the names of all that was seen, and none of its data

    def look_at(self, dump: Dump) -> None:
        self._seen.items |= {key: Item(key, None, None) for key in dump.items}
        self._seen.raw_globs |= dump.raw_globs

    def why_not(self, member: Member) -> str | None:
        """Why an entry is left out, or None when it is selected."""
        return self._selector.why_not(Match(member.key, member, None))

    def excludes(self, *paths: str) -> bool:
        """Whether a file is left out under any of its names. Only --exclude can do that."""
        # Every name is tried, so that each glob that matches is known not to be idle.
        reasons = [self.why_not(UnreadableFile(path, path, "", "")) for path in paths]
        return any(reasons)

    def finish(self) -> list[Notice]:
        """Refuses a selector that matched nothing."""
        return self._selector.finish([self._seen])
