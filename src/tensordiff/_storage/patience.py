"""How long a server is waited for. Once it is given up, it is given up for the whole run."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from tensordiff._base.errors import FormatError, TensorDiffError, cause_at

ATTEMPTS = 4
FIRST_PAUSE_SECONDS = 0.25
# An attempt has stalled when this long brings fewer than that many bytes.
STALL_SECONDS, LEAST_BYTES = 20.0, 1 << 16
# No attempt starts later than this after the first, so a request fails within 50 seconds.
LAST_START_SECONDS = 30.0
Result = TypeVar("Result")


class ServerError(OSError):
    """A passing fault that we have put into words ourselves, so that they hold no secret."""


class StalledError(ServerError, TimeoutError):
    pass


class BusyError(ServerError):
    """The server has said when to ask again."""

    def __init__(self, text: str, seconds: float) -> None:
        super().__init__(f"{text}, and asks for a pause of {seconds:.0f} s")
        self.seconds = seconds


class Patience:
    def __init__(self, url: str) -> None:
        self._url = url
        self._given_up: str | None = None

    def retried(self, action: Callable[[], Result]) -> Result:
        start, attempts = time.monotonic(), 0
        while not self._given_up:
            attempts += 1
            try:
                return action()
            except TensorDiffError:
                raise
            except FileNotFoundError:
                raise FileNotFoundError(2, "No such file or folder") from None
            except PermissionError as error:
                raise FormatError(f"permission denied ({self._cause(error)})") from None
            except Exception as error:  # each driver has its own kinds of passing fault
                pause = FIRST_PAUSE_SECONDS * 2 ** (attempts - 1)
                pause = max(pause, error.seconds) if isinstance(error, BusyError) else pause
                if (
                    attempts == ATTEMPTS
                    or time.monotonic() - start + pause > LAST_START_SECONDS + 0.5
                ):
                    times = "once" if attempts == 1 else f"{attempts} times"
                    cause = self._cause(error)
                    self._given_up = self._given_up or f"the server failed {times}: {cause}"
                else:
                    time.sleep(pause)
        raise FormatError(self._given_up)

    def _cause(self, error: Exception) -> str:
        return str(error) if isinstance(error, ServerError) else cause_at(self._url, error)


def stalled() -> StalledError:
    return StalledError(f"less than {LEAST_BYTES >> 10} KiB came in {STALL_SECONDS:g} s")
