"""JUnit XML: a test case for each entry."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tensordiff._model.results import Entry, Report

from . import describe, summary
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


def render(report: Report) -> str:
    root = Element("testsuites", name="tensordiff")
    suite = SubElement(root, "testsuite", name=safe(f"{report.expected} against {report.actual}"))
    for entry in report.entries:
        _add_case(suite, entry)
    if report.trouble and not report.summary["error"]:
        _add_case(suite, Entry("comparison", "error", True, None, None, error=report.trouble))
    if report.fails_strictly:
        case = SubElement(suite, "testcase", classname="tensordiff", name="--strict")
        failure = SubElement(case, "failure", message=safe(summary.verdict(report)), type="strict")
        failure.text = "\n".join(map(safe, [*summary.side_file_texts(report), *report.warnings]))
    for element in (root, suite):
        element.set("tests", str(len(suite)))
        for name, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            element.set(name, str(len(suite.findall(f"testcase/{tag}"))))
    first = [f"First divergence: {report.first_divergence.key}"] if report.first_divergence else []
    notes = [
        *first,
        *summary.side_file_texts(report),
        *summary.cautions(report),
        *summary.coverage(report),
        summary.verdict(report),
    ]
    SubElement(suite, "system-out").text = "\n".join(map(safe, notes))
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'
