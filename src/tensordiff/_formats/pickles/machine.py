"""Runs pickle opcodes without importing or calling anything.

Where pickle would call a class or function, this builds a Call: inert data that says what was
asked for. The standard Unpickler is not used, because even with `find_class` overridden it sets
attributes, hashes nested keys and allocates as the file says.
"""

from __future__ import annotations

import codecs
import io
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, BinaryIO
from warnings import catch_warnings

from tensordiff._base import limits
from tensordiff._base.errors import FormatError
from tensordiff._base.patterns import regex
from tensordiff._base.records import NamedTuple
from tensordiff._conventions.modules import MANGLING
from tensordiff._tensor.source import Source


class Global(NamedTuple):
    name: str


class Call:
    """`name(*args)`, and what the pickle then did to the result."""

    __slots__ = ("appended", "args", "items", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...]) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.items: dict[Any, Any] = {}
        self.appended: list[Any] = []


PERSISTENT_ID, JOBLIB_ARRAY = "<persistent id>", "joblib.numpy_pickle.NumpyArrayWrapper"
_RENAMED_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TEXT = ("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE")
_BYTES = ("BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8")
_NUMBERS = ("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT")
_LITERALS = frozenset(_TEXT + _BYTES + _NUMBERS)
_KEY_NODES = 256
# BINFLOAT, BININT1, BININT2 and BININT, each with its bytes.
_RUN_OF_NUMBERS = regex(rb"(?:G.{8}|K.|M..|J....)+", re.DOTALL)
_LIKELY_A_RUN = 8


def load(
    source: Source,
    offset: int = 0,
    identities: list[Any] | None = None,
    inline: Callable[[Source, Call, int], int] | None = None,
) -> tuple[Any, int]:
    """The pickle at `offset` and the offset after it. Persistent ids are added to `identities`.

    `inline` takes the data that joblib puts after an array's description, and returns its end.
    """
    machine = _Machine([] if identities is None else identities)
    with source.open() as file:
        file.seek(offset)
        stream: Any = _Stream(file, source.size - offset)
        try:
            literals = 0
            for name, argument in _opcodes(stream):
                if name not in _LITERALS:
                    machine.run(name, argument)
                    literals = 0
                    if name == "BUILD" and inline and machine.stack[-1].name == JOBLIB_ARRAY:
                        file.seek(inline(source, machine.stack[-1], file.tell()))
                    continue
                machine.stack.append(argument)
                machine.last = name
                if (literals := literals + 1) % _LIKELY_A_RUN == 0:
                    machine.stack += _numbers_that_follow(file)
            return machine.stack.pop(), file.tell()
        except (ValueError, IndexError, KeyError, TypeError, AttributeError) as error:
            raise FormatError(
                f"its pickle is cut short or damaged near byte {file.tell():,}: {str(error)[:80]}"
            ) from None


def starts_a_memo(head: bytes) -> bool:
    """Whether these are opcodes up to a first memo entry, as in any pickle of an object."""
    with suppress(ValueError, OverflowError, MemoryError), catch_warnings(action="ignore"):
        for name, argument in _opcodes(io.BytesIO(head)):
            if name in ("PUT", "BINPUT"):
                return argument in (0, 1)
    return False


def _opcodes(stream: Any) -> Iterator[tuple[str, Any]]:
    readers, name = _argument_readers(), ""
    while name != "STOP":
        if (code := stream.read(1)) not in readers:
            raise ValueError(f"opcode {code!r} is unknown" if code else "it ends before STOP")
        name, read_argument = readers[code]
        yield name, read_argument and read_argument(stream)


@cache
def _argument_readers() -> dict[bytes, tuple[str, Any]]:
    """Those of pickletools, but for the lines of text that it takes to be ASCII."""
    import pickletools

    own = {"GLOBAL": _two_names, "INST": _two_names, "STRING": _python_2_string}
    return {
        opcode.code.encode("latin-1"): (
            opcode.name,
            own.get(opcode.name, opcode.arg and opcode.arg.reader),
        )
        for opcode in pickletools.opcodes
    }


def _line(stream: Any) -> bytes:
    if not (line := stream.readline()).endswith(b"\n"):
        raise ValueError("a line has no end")
    return line[:-1].removesuffix(b"\r")


def _two_names(stream: Any) -> tuple[str, str]:
    return _line(stream).decode(), _line(stream).decode()


def _python_2_string(stream: Any) -> str:
    return codecs.decode(_line(stream)[1:-1], "unicode_escape")


def _numbers_that_follow(file: io.BufferedReader) -> list[Any]:
    """A long list of numbers is most of a pickle's opcodes, so they are decoded in bulk."""
    numbers = []
    while run := _RUN_OF_NUMBERS.match(file.peek()):
        # The pattern has let through no opcode but those four, so nothing can be called.
        numbers += pickle.loads(pickle.MARK + file.read(run.end()) + pickle.LIST + pickle.STOP)
    return numbers


class _Stream:
    """Refuses a length that the file cannot hold, before memory is taken for it."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._read, self._size = file.read, size
        self.readline = file.readline

    def read(self, length: int) -> bytes:
        if length > self._size:
            raise ValueError("a length is larger than the file")
        if length > limits.PICKLE_BYTES:
            raise FormatError(f"{length:,} bytes inside a pickle, past the limit")
        return self._read(length)


class _Machine:
    def __init__(self, identities: list[Any]) -> None:
        self._identities = identities
        self.stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self.last = ""

    def _since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._marks.pop()
        return items

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def run(self, name: str, argument: Any) -> None:
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "MARK":
                self._marks.append(self.stack)
                self.stack = []
            case "SETITEM" | "SETITEMS":
                flat = self._pop(2) if name == "SETITEM" else self._since_mark()
                target = self.stack[-1]
                _set_items(target.items if isinstance(target, Call) else target, flat)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if name == "APPEND" else self._since_mark()
                target = self.stack[-1]
                (target.appended if isinstance(target, Call) else target).extend(items)
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP" if self.last == "REDUCE":
                _keep_effect(self.stack.pop())
            case "POP":
                self.stack.pop() if self.stack else self._since_mark()
            case "POP_MARK":
                self._since_mark()
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                value = self._make(name, argument)
                self.stack.append(value)
        self.last = name

    def _make(self, name: str, argument: Any) -> Any:
        match name:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(name[-1])))
            case "TUPLE":
                return tuple(self._since_mark())
            case "REDUCE" | "NEWOBJ":
                return _call(*self._pop(2))
            case "BINPERSID" | "PERSID":
                self._identities.append(self.stack.pop() if argument is None else argument)
                return Call(PERSISTENT_ID, (self._identities[-1],))
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                return _CONSTANTS[name]
            case "EMPTY_LIST" | "LIST":
                return self._since_mark() if name == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                return _set_items({}, self._since_mark() if name == "DICT" else [])
            case "EMPTY_SET" | "FROZENSET":
                return Call("builtins.set", (self._since_mark() if name == "FROZENSET" else [],))
            case "GLOBAL":
                return _global(*argument)
            case "STACK_GLOBAL":
                return _global(*self._pop(2))
            case "NEWOBJ_EX":
                target, args, keywords = self._pop(3)
                return _call(target, (*args, keywords))
            case "INST":
                return _call(_global(*argument), tuple(self._since_mark()))
            case "OBJ":
                target, *args = self._since_mark()
                return _call(target, tuple(args))
            case "BYTEARRAY8":
                return bytes(argument)
            case "DUP":
                return self.stack[-1]
        raise FormatError(f"its pickle uses {name}, which refers to something outside the file")


def _global(module: Any, name: Any) -> Global:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise TypeError("a name is not text")
    module = _RENAMED_MODULES.get(module, module).replace("numpy._core", "numpy.core")
    module = module.removeprefix("sklearn.externals.")  # scikit-learn once held a copy of joblib
    return Global(MANGLING.sub("", f"{module}.{name}"))


def _call(target: Any, args: Any) -> Call:
    if type(args) is not tuple:
        raise TypeError("arguments are not a tuple")
    # The legacy torch format refers to a module's class as ("module", class, file, source).
    match target:
        case Global(name) | Call(name="<persistent id>", args=(("module", Global(name), *_),)):
            return Call(name, args)
    return Call("<call>", (target, *args))


def _keep_effect(call: Call) -> None:
    """A call whose result is dropped changes its first argument, as a `state_setter` does."""
    args = call.args[1:] if call.name == "<call>" else call.args
    if len(args) > 1 and isinstance(target := args[0], Call):
        target.appended.append(Call(call.name, args[1:]))


def _set_items(target: Any, flat: list[Any]) -> Any:
    if type(target) is not dict:
        raise TypeError("items are set on something that is not a dict")
    target.update(checked_pairs(zip(flat[::2], flat[1::2], strict=True)))
    return target


def checked_pairs(pairs: Iterable[Any]) -> Iterable[tuple[Any, Any]]:
    """Hashing a tuple walks all of it, so a deep or heavily shared one cannot be a key."""
    for key, value in pairs:
        if isinstance(key, tuple):
            nodes = [key]
            for node in nodes:
                nodes.extend(node if isinstance(node, tuple) else ())
                if len(nodes) > _KEY_NODES:
                    raise FormatError(f"a dict key has over {_KEY_NODES} parts, past the limit")
        yield key, value


def fields_of(state: Any) -> dict[Any, Any]:
    """An object's attributes, from its `__dict__`, its slots, or whatever it chose to save."""
    match state:
        case None:
            return {}
        case dict():
            return state
        case (dict() | None as attributes, dict(slots)):
            return (attributes or {}) | slots
        case Call(name="collections.OrderedDict", args=()):
            return state.items
    return {"__state__": state}
