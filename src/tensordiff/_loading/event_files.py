"""A folder of TensorBoard's event files, as the runs that it holds."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensordiff._base.errors import FormatError, TensorDiffError, cause_of
from tensordiff._formats.interface import Contents
from tensordiff._formats.logged.readers import EVENTS
from tensordiff._formats.logged.tensorboard import read_events
from tensordiff._storage.folders import Found


def runs_in(files: Sequence[Found]) -> Iterator[tuple[Contents, str, list[str]]]:
    """Each run's series, what its keys begin with, and its files.

    A lone run's folder adds nothing to the keys, since a Trainer names it for the time of day.
    """
    by_folder: dict[str, list[Found]] = {}
    for file in files:
        by_folder.setdefault(posixpath.dirname(file.relative), []).append(file)
    for folder, its_files in by_folder.items():
        paths = [file.relative for file in its_files]
        try:
            contents = read_events([file.source for file in its_files if file.source])
        except FormatError as error:
            raise FormatError(f"{paths[0]}: {error}") from None
        except TensorDiffError:
            raise
        except Exception as error:  # protobuf has its own kinds for damage
            raise FormatError(f"{paths[0]}: not a valid event file ({cause_of(error)})") from None
        prefix = folder if len(by_folder) > 1 else ""
        yield replace(contents, _format=EVENTS.name), prefix, paths
