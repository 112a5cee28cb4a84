"""Fills a template, and makes of it one file that needs nothing else and can fetch nothing."""

from __future__ import annotations

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import jinja2

from .text import number, safe, shell

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_CHARACTERS = 400


def cut(text: str) -> str:
    text, half = safe(text), _CHARACTERS // 2
    return text if len(text) <= _CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _link(key: str) -> str:
    return "#" + quote(cut(key), safe="/")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: cut(value) if type(value) is str else value,
    )
    environment.filters |= {"link": _link, "number": number, "shell": shell, "count": "{:,}".format}
    return environment


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def filled(template: str, **values: Any) -> str:
    script = _asset("report.js")
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"{_POLICY}; script-src 'sha256-{checksum}'"
    style = _asset("report.css")
    return (
        _environment()
        .get_template(template)
        .render(policy=policy, script=script, style=style, **values)
    )
