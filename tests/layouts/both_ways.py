"""Compares a source with its port in either order, and requires the same answer."""

from helpers import compare, kinds


def both_ways(source, port, **options):
    """The report with the source as expected."""
    there = compare(source, port, auto_pair=True, **options)
    back = compare(port, source, auto_pair=True, **options)
    assert there.verdict == back.verdict
    assert sum(e.failed for e in there.entries) == sum(e.failed for e in back.entries)
    return there


def failures(report):
    """The kinds of findings of each failed entry, by expected's own key where it has one."""
    return {
        (entry.expected or entry.actual).key: kinds(entry)
        for entry in report.entries
        if entry.failed
    }


def assert_passes(source, port, **options):
    report = both_ways(source, port, **options)
    assert report.verdict == "pass", str(report)
    return report


def swapped(state, first, second):
    """With the tensors of two modules, or two keys, in each other's places."""
    return {
        key: state[key.replace(first, second) if first in key else key.replace(second, first)]
        for key in state
    }
