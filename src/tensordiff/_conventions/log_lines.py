"""What a line of a log says only about when, where or how fast a program ran."""

from __future__ import annotations

import re

_FIGURE = r"[0-9]++(?:\.[0-9]++)?"
_CLOCK = r"[0-9]{1,2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]++)?(?:Z|[-+][0-9]{2}:?[0-9]{2}| [AP]M)?"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_WHEN = (
    rf"[0-9]{{4}}[-/][0-9]{{2}}[-/][0-9]{{2}}(?:[ T](?:{_CLOCK}|[0-9]{{2}}:[0-9]{{2}}))?",
    r"[0-9]{1,2}/[0-9]{1,2}/20[0-9]{2}|[0-9]{1,2}\.[0-9]{1,2}\.20[0-9]{2}",
    rf"(?:\w{{3}} )?{_MONTH} ++[0-9]{{1,2}} {_CLOCK}(?: [A-Z]{{3,4}})?(?: 20[0-9]{{2}})?",  # ctime
    rf"[IWE][0-9]{{4}} {_CLOCK} ++[0-9]++",  # glog, with its thread
    rf"(?:[0-9]{{2}}-[0-9]{{2}} )?{_CLOCK}",
)
_HOW_FAST = (
    rf"{_FIGURE} ?(?:[nuµm]?s|secs?|seconds|minutes)(?:/\w++)?",
    rf"{_FIGURE} ?[A-Za-z]++(?:/s|/sec| per second)",
    r"(?i:(?:[a-z]++_)?(?:time|timestamp|runtime|elapsed|took|latency|throughput))"
    rf"['\"]?[:= ]++(?:{_CLOCK}|{_FIGURE}(?![-/:0-9])(?: ?(?:[nuµm]?s|secs?|seconds|\w++/s)\b)?)",
)
_WHERE = (
    r"DEBUG|INFO|pid[:= ]++[0-9]++|at 0x[0-9a-f]++|cuda(?::[0-9]++)?|cpu|mps|xpu",
    r"v?[0-9]++\.[0-9]++\.[0-9]++(?:\+\w++)?",  # a release
    r"\w++\.(?:py|cc|cpp):[0-9]++\]?",
)
_OTHERS = (
    r"\x1b\[[0-9;]*+m|\[rank[0-9]++\]|^(?:In ?|Out)\[[0-9]++\]:",
    r"^\[ *+[0-9]++\.[0-9]++\](?= \w)",  # seconds since the start
    r"[0-9]{1,3}%\|[^|]*+\| *+[0-9]++/[0-9]++|\[[0-9:]++<[0-9:?]++(?:, \?it/s)?",  # tqdm
    r"(?<!\S)[.~]?/[\w.-]++/\S*+",  # a path
)
_CIRCUMSTANCE = re.compile(
    rf"(?<![\w.])(?:{'|'.join((*_WHEN, *_HOW_FAST, *_WHERE))})(?!\w)|{'|'.join(_OTHERS)}"
)


def without_circumstances(line: str) -> str:
    return _CIRCUMSTANCE.sub(" ", line)
