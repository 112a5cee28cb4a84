"""JUnit XML: a test case for each entry, and for each problem that has none."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Entry

from . import describe, summary
from .problems import Problem, Topic, problems
from .text import safe


def _add_case(suite: Element, entry: Entry) -> None:
    case = SubElement(suite, "testcase", classname="tensordiff", name=safe(entry.key))
    if entry.status in ("equal", "close"):
        if entry.findings:
            SubElement(case, "system-out").text = safe(entry.findings[0].text)
        return
    tag = "error" if entry.error else "failure" if entry.failed else "skipped"
    texts = [
        describe.types_text(entry),
        *(f.text for f in entry.findings),
        *describe.details(entry),
    ]
    texts = [safe(text) for text in texts if text]
    message = f"{entry.status}: {'; '.join(texts[:2])}"
    SubElement(case, tag, message=message, type=entry.status).text = "\n".join(texts)


def _add_problem(suite: Element, problem: Problem) -> None:
    case = SubElement(suite, "testcase", classname="tensordiff", name=problem.title)
    tag = "error" if problem.topic is Topic.UNREADABLE else "failure"
    texts = list(map(safe, problem.texts))
    SubElement(case, tag, message=texts[0], type=problem.topic.name.lower()).text = "\n".join(texts)


def render(report: Comparison) -> str:
    root = Element("testsuites", name="tensordiff")
    suite = SubElement(root, "testsuite", name=safe(f"{report.expected} against {report.actual}"))
    for entry in report.entries:
        _add_case(suite, entry)
    found = problems(report)
    for problem in found:
        if problem.counts and not problem.entries:
            _add_problem(suite, problem)
    for element in (root, suite):
        element.set("tests", str(len(suite)))
        for name, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            element.set(name, str(len(suite.findall(f"testcase/{tag}"))))
    notes = [
        *(line for problem in found if problem.texts for line in (problem.title, *problem.texts)),
        *summary.cautions(report),
        *summary.coverage(report).sentences(),
        *filter(None, [summary.harmless(report, 200)]),
        summary.verdict(report),
    ]
    SubElement(suite, "system-out").text = "\n".join(map(safe, notes))
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'
