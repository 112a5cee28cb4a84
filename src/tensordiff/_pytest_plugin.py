"""The `tensordiff_golden` fixture. pytest imports this at every start, so it imports little."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

_UPDATE = "--tensordiff-update"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tensordiff").addoption(
        _UPDATE, action="store_true", help="write the golden dumps of tensordiff_golden anew"
    )


@pytest.fixture
def tensordiff_golden(request: pytest.FixtureRequest) -> Callable[..., None]:
    """`tensordiff_golden(value, name=None, **options)` asserts that `value` is as it was stored.

    With `fingerprint=True`, only a fingerprint is stored.
    """
    from ._api.functions import fingerprint as write_fingerprint
    from ._capture.record.golden import check_golden_fingerprint, folder_name, replace_golden
    from ._commands.fingerprint import is_a_stream
    from .testing import assert_close

    calls = 0

    def check(
        value: Any, name: str | None = None, fingerprint: bool = False, **options: Any
    ) -> None:
        __tracebackhide__ = True
        nonlocal calls
        calls += name is None
        test = request.node.nodeid.partition("::")[2].replace("::", ".")
        suffix = f".{name}" if name is not None else f".{calls}" if calls > 1 else ""
        folder = Path(request.path.parent, "golden", request.path.stem, folder_name(test + suffix))
        folder = folder.with_name(f"{folder.name}.tdfp") if fingerprint else folder
        if request.config.getoption(_UPDATE):
            if fingerprint:
                check_golden_fingerprint(folder)
                write_fingerprint(value, folder)
            else:
                replace_golden(folder, value)
        elif not folder.exists():
            pytest.fail(f"there is no golden dump at {folder}; write it with pytest {_UPDATE}")
        else:
            assert_close(
                dict(value) if fingerprint and is_a_stream(value) else value, folder, **options
            )

    return check
