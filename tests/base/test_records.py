"""The quick classes behave as those of the standard library do."""

import copy
import dataclasses
import inspect
import pickle
import re
import typing

import pytest

from tensordiff._base.patterns import regex
from tensordiff._base.records import NamedTuple, record


@record
class Note:
    """A docstring."""

    text: str
    count: int = 0
    tags: tuple = dataclasses.field(default_factory=tuple)
    aside: str = dataclasses.field(default="", compare=False, repr=False)


class Point(NamedTuple):
    x: int
    y: int = 5

    @property
    def total(self):
        return self.x + self.y


def test_a_record_is_a_frozen_dataclass():
    note = Note("a", aside="b")
    assert dataclasses.asdict(note) == {"text": "a", "count": 0, "tags": (), "aside": "b"}
    assert note == Note("a") != Note("a", 1) and hash(note) == hash(Note("a"))
    assert note != ("a", 0, ())
    assert repr(note) == "Note(text='a', count=0, tags=())"
    assert dataclasses.replace(note, count=2) == Note("a", 2)
    assert pickle.loads(pickle.dumps(note)).aside == copy.deepcopy(note).aside == "b"
    assert list(inspect.signature(Note).parameters) == ["text", "count", "tags", "aside"]
    assert Note.__doc__ == "A docstring."
    with pytest.raises(dataclasses.FrozenInstanceError):
        note.count = 1
    with pytest.raises(TypeError):
        Note()


def test_a_named_tuple_is_like_that_of_typing():
    standard = typing.NamedTuple("Point", [("x", int), ("y", int)])(1, 5)
    point = Point(1)
    assert (point, hash(point), repr(point)) == (standard, hash(standard), repr(standard))
    assert (point._fields, point._asdict()) == (standard._fields, standard._asdict())
    assert point._replace(y=2).total == Point._make([1, 2]).total == Point(y=2, x=1).total == 3
    assert pickle.loads(pickle.dumps(point)).total == 6
    with pytest.raises(ValueError, match="no field 'z'"):
        point._replace(z=1)
    with pytest.raises(AttributeError):
        point.x = 2
    with pytest.raises(TypeError):
        Point(1, 2, 3)


def test_a_pattern_is_compiled_at_its_first_use():
    assert regex("a+", re.IGNORECASE).fullmatch("aA")
    broken = regex("(")
    with pytest.raises(re.error):
        broken.match("")
