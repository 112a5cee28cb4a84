"""The first command's whole answer.

Where the sides do not pair as they are, the comparison goes on under the arguments that it would
suggest, and reports what it finds there. It still fails until the user has given them.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tensordiff._advice import steps
from tensordiff._advice.accepting import not_accepted
from tensordiff._advice.steps import JOIN_THE_RANKS, Step
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.progress import Progress, no_progress
from tensordiff._model.comparison import Comparison
from tensordiff._options.checks import checked_options
from tensordiff._options.config import with_arguments
from tensordiff._options.options import named_inputs
from tensordiff._outcome.codes import Code, Form
from tensordiff._outcome.notices import Notice, has_code, in_form
from tensordiff._pairing.plan import Plan
from tensordiff._pairing.request import Request
from tensordiff._storage.inputs import Inputs

from .compare import Comparing, Examination, comparing


def answer(
    expected: Any,
    actual: Any,
    keywords: Mapping[str, Any],
    progress: Progress = no_progress,
    with_pictures: bool = False,
    inputs: Inputs | None = None,
    goes_on: bool = True,
) -> Comparison:
    """Trouble that stops the run is raised; trouble that does not is in the report."""
    inputs = inputs or Inputs()
    with ExitStack() as cleanup:
        if (path := checked_options(keywords).get("write_config")) is not None:
            from .config_file import config_file

            named = named_inputs(expected, actual, keywords)
            file = cleanup.enter_context(config_file(path, named, inputs))
        with comparing(expected, actual, keywords, progress, with_pictures, inputs) as both:
            found = _GoingOn(both, goes_on and both.options.explain).run()
        both.recheck(found)
        if path is not None and not has_code(Code.TROUBLE, found.notices):
            from tensordiff._advice.saved_config import config_text

            text = config_text(found.options, both.rules, found.inferred, found.entries, path)
            file.write(text.encode(errors="replace"))
            file.commit()
    return found.concluded()


class _GoingOn:
    def __init__(self, both: Comparing, may_go_on: bool) -> None:
        self._both, self._may_go_on = both, may_go_on
        self._options = both.options
        self._taken: list[Step] = []
        self._notes: list[Notice] = []

    def run(self) -> Examination:
        try:
            found = self._under_every_step()
            if self._options is self._both.options or not has_code(Code.TROUBLE, found.notices):
                return self._concluded(found)
            why = next(each.text for each in found.notices if each.code is Code.TROUBLE)
        except TensorDiffError as error:
            if self._options is self._both.options:
                raise
            why = str(error)
        found = self._both.examined(self._both.options)
        note = Notice(Code.NOTE, f"the arguments below were tried, and gave an error: {why}")
        return replace(found, notices=[*found.notices, note])

    def _under_every_step(self) -> Examination:
        while True:
            found = self._both.examined_unless(self._options, self._step_before_reading)
            step = found if isinstance(found, Step) else self._step_after_reading(found)
            if step is None:
                assert isinstance(found, Examination)
                return found
            self._options = with_arguments(self._options, step.args)
            if step is JOIN_THE_RANKS:
                self._notes.append(
                    Notice(
                        Code.NOTE,
                        "the per-rank files were joined into whole tensors, by the layout that they"
                        " record",
                    )
                )
            else:
                self._taken.append(step)

    def _step_before_reading(self, plan: Plan, request: Request) -> Step | None:
        if steps.pairs_with_nothing_until_joined(plan, request):
            return JOIN_THE_RANKS  # which accepts no difference
        if not self._may_go_on:
            return None
        step = self._if_new(steps.step_for_leftovers(plan, request, self._both.request_for))
        return step or (self._if_new(steps.step_for_dtypes(plan, request)) if self._taken else None)

    def _step_after_reading(self, found: Examination) -> Step | None:
        if not (self._may_go_on and found.has_failed) or has_code(Code.TROUBLE, found.notices):
            return None
        suggestions = in_form(Form.SUGGESTION, found.notices)
        request = self._both.request_for(self._options)
        step = steps.step_after_reading(suggestions, found.entries, request, bool(self._taken))
        return self._if_new(step)

    def _if_new(self, step: Step | None) -> Step | None:
        """Each kind of step is taken once."""
        taken = {(each.args[0], each.what) for each in self._taken}
        return step if step and (step.args[0], step.what) not in taken else None

    def _concluded(self, found: Examination) -> Examination:
        found = replace(found, notices=[*found.notices, *self._notes])
        if not self._taken:
            return found
        shown = steps.what_pairing_showed(
            found.entries, bool(found.inferred and found.inferred.axes)
        )
        notice = not_accepted(
            [*self._taken, *shown], found.concluded(), self._both.request_for(self._options)
        )
        return replace(found, notices=[notice, *found.notices])
