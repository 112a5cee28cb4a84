"""What a fingerprint keeps of its dump beside the items, so that it gets that dump's verdict."""

from __future__ import annotations

from dataclasses import dataclass, field

from .dump import FilePrint, Leaf, Packaging, Program


@dataclass(eq=False, repr=False)
class Original:
    """Its fields are those of a Dump."""

    packaging: Packaging = field(default_factory=Packaging)
    file_prints: dict[str, FilePrint] = field(default_factory=dict)
    programs: dict[str, Program] = field(default_factory=dict)
    owners: dict[str, str] = field(default_factory=dict)  # of the keys that are attributes
    extras: dict[str, str] = field(default_factory=dict)
    replicas: dict[str, dict[str, Leaf]] = field(default_factory=dict)  # only where they differ
