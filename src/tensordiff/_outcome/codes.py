"""Everything that a stage can say, and what each means for the verdict.

This table is the whole policy: a thing passes only under a code whose fate lets it.
"""

from __future__ import annotations

from enum import Enum, StrEnum, auto
from typing import Self


class Fate(Enum):
    """What became of something in an input."""

    AGREES = auto()
    DIFFERS = auto()
    ERROR = auto()
    UNDECIDED = auto()
    EXCUSED = auto()  # by a flag or a rule of the user's
    HARMLESS = auto()  # it holds nothing to judge
    HARMLESS_DIFFERENCE = auto()  # it fails only under --strict
    TOLERATED = auto()  # it may matter, and fails only under --strict
    OVERLOOKED = auto()  # it may matter, and passes


class Form(Enum):
    """Under which field of a report a notice is told."""

    SILENT = auto()  # entries or side files tell it, or there is nothing to tell
    WARNING = auto()
    LEFT_OUT = auto()
    SKIPPED = auto()
    SUGGESTION = auto()
    CAUSE = auto()


class Code(StrEnum):
    """A kind of notice. One without a fate only informs."""

    fate: Fate | None
    form: Form

    def __new__(cls, value: str, fate: Fate | None, form: Form = Form.WARNING) -> Self:
        code = str.__new__(cls, value)
        code._value_, code.fate, code.form = value, fate, form
        return code

    # Judged.
    AGREES = "agrees", Fate.AGREES, Form.SILENT
    DIFFERS = "differs", Fate.DIFFERS, Form.SILENT
    SAME_BYTES = "same_bytes", Fate.AGREES
    COPY = "copy", Fate.AGREES, Form.LEFT_OUT
    AFTER_A_FAILURE = "after_a_failure", Fate.DIFFERS, Form.LEFT_OUT
    TROUBLE = "trouble", Fate.ERROR, Form.SILENT
    UNREADABLE = "unreadable", Fate.ERROR, Form.SILENT

    # Excused by the user: directly, or by a flag that accepts another format.
    ALLOWED = "allowed", Fate.EXCUSED, Form.SILENT
    NOT_SELECTED = "not_selected", Fate.EXCUSED, Form.LEFT_OUT
    NOT_IN_THIS_FORMAT = "not_in_this_format", Fate.EXCUSED, Form.LEFT_OUT

    # Harmless.
    NO_DATA = "no_data", Fate.HARMLESS, Form.SKIPPED
    LAYOUT = "layout", Fate.HARMLESS, Form.SILENT
    LONE_VALUE = "lone_value", Fate.HARMLESS, Form.SILENT
    WITHIN_EXPERTS = "within_experts", Fate.HARMLESS, Form.LEFT_OUT

    # Not judged.
    UNACCOUNTED = "unaccounted", Fate.UNDECIDED
    UPDATE_TOO_SMALL = "update_too_small", Fate.UNDECIDED

    # Differences that pass unless --strict is given.
    SIDE_FILE_DIFFERS = "side_file_differs", Fate.TOLERATED, Form.SILENT
    METADATA_DIFFERS = "metadata_differs", Fate.TOLERATED
    REPLICAS_DIFFER = "replicas_differ", Fate.TOLERATED
    RANK_LACKS_KEYS = "rank_lacks_keys", Fate.TOLERATED
    NO_RANK_0 = "no_rank_0", Fate.TOLERATED
    UNEVEN_REPLICAS = "uneven_replicas", Fate.TOLERATED
    ZEROED_MOMENTS = "zeroed_moments", Fate.TOLERATED
    TOO_NOISY = "too_noisy", Fate.TOLERATED
    MOSTLY_REROUTED = "mostly_rerouted", Fate.TOLERATED
    RESULT_NOT_RETURNED = "result_not_returned", Fate.TOLERATED

    # What passes without having been judged.
    HIDDEN_FOLDER = "hidden_folder", Fate.OVERLOOKED, Form.SKIPPED
    PARTLY_READ = "partly_read", Fate.OVERLOOKED
    PROGRAM_NOT_READ = "program_not_read", Fate.OVERLOOKED
    ONE_SHARD = "one_shard", Fate.OVERLOOKED
    NOT_IN_THE_INDEX = "not_in_the_index", Fate.OVERLOOKED
    INCOMPLETE_RECORDING = "incomplete_recording", Fate.OVERLOOKED
    NOT_RECORDED = "not_recorded", Fate.OVERLOOKED
    NAN_ON_BOTH_SIDES = "nan_on_both_sides", Fate.OVERLOOKED
    UNKNOWN_CONVERSION = "unknown_conversion", Fate.OVERLOOKED
    LONE_RESULT = "lone_result", Fate.OVERLOOKED, Form.SILENT
    NOT_JUDGED = "not_judged", Fate.OVERLOOKED, Form.LEFT_OUT
    DROPPED = "dropped", Fate.OVERLOOKED, Form.SILENT

    # For information.
    NO_TENSORS = "no_tensors", None, Form.SKIPPED
    NOTE = "note", None
    ATTRIBUTES_LEFT_OUT = "attributes_left_out", None
    IDLE_OPTION = "idle_option", None
    INFERRED = "inferred", None
    CAUSE = "cause", None, Form.CAUSE
    NEXT_STEP = "next_step", None, Form.SUGGESTION
    LOOKS_SHARDED = "looks_sharded", None, Form.SUGGESTION
    LOOKS_QUANTIZED = "looks_quantized", None, Form.SUGGESTION
