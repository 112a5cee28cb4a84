"""Plain pickles, with the arrays that joblib before 0.10 saved in files of their own."""

from __future__ import annotations

from typing import Any

from tensordiff._base.errors import FormatError
from tensordiff._tensor.source import Source

from .built_in import NPY
from .interface import Contents
from .pickles.interpreter import Interpreter
from .pickles.machine import Call
from .pickles.reading import BUILDERS, read_pickles

_MODULES = ("joblib.numpy_pickle", "joblib.numpy_pickle_compat")


def read(source: Source) -> Contents:
    def array_in_a_file(pickle: Interpreter, call: Call) -> Any:
        name = call.state["filename"]
        file = source.sibling(name)
        pickle.other_files[name] = file.size
        return pickle.simplify(NPY.read(file).root)

    builders = {f"{module}.NDArrayWrapper": array_in_a_file for module in _MODULES}
    builders |= {f"{module}.ZNDArrayWrapper": _refuse for module in _MODULES}
    return read_pickles(source, {**BUILDERS, **builders})


def _refuse(pickle: Interpreter, call: Call) -> Any:
    raise FormatError("joblib before 0.10 compressed this array; load it, and save it again")
