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
    SAME_BYTES = "same_bytes", Fate.AGREES
    COPY = "copy", Fate.AGREES, Form.LEFT_OUT
    DIFFERS = "differs", Fate.DIFFERS, Form.SILENT
    METADATA_DIFFERS = "metadata_differs", Fate.DIFFERS
    NOT_ACCEPTED = "not_accepted", Fate.DIFFERS, Form.SUGGESTION
    AFTER_A_FAILURE = "after_a_failure", Fate.DIFFERS, Form.LEFT_OUT
    TROUBLE = "trouble", Fate.ERROR, Form.SILENT
    UNREADABLE = "unreadable", Fate.ERROR, Form.SILENT

    # Excused by the user: directly, or by comparing with another format.
    ALLOWED = "allowed", Fate.EXCUSED, Form.SILENT
    NOT_SELECTED = "not_selected", Fate.EXCUSED, Form.LEFT_OUT
    NOT_IN_THIS_FORMAT = "not_in_this_format", Fate.EXCUSED, Form.LEFT_OUT
    PROGRAM_CONVERTED = "program_converted", Fate.EXCUSED

    # Harmless. `_conventions/harmless.py` lists the files and values that are.
    NO_DATA = "no_data", Fate.HARMLESS, Form.SKIPPED
    LAYOUT = "layout", Fate.HARMLESS, Form.SILENT
    LONE_VALUE = "lone_value", Fate.HARMLESS, Form.SILENT
    ADDED_BY_THE_QUANTIZER = "added_by_the_quantizer", Fate.HARMLESS, Form.LEFT_OUT
    WITHIN_EXPERTS = "within_experts", Fate.HARMLESS, Form.LEFT_OUT
    AFTER_THE_PARTING = "after_the_parting", Fate.HARMLESS, Form.LEFT_OUT
    OTHER_INTERFACE = "other_interface", Fate.HARMLESS_DIFFERENCE, Form.LEFT_OUT
    ANOTHER_QUANTITY = "another_quantity", Fate.HARMLESS_DIFFERENCE, Form.LEFT_OUT
    HARMLESS_DIFFERENCE = "harmless_difference", Fate.HARMLESS_DIFFERENCE, Form.SILENT

    # Undecided.
    UNACCOUNTED = "unaccounted", Fate.UNDECIDED
    NO_FINITE_VALUES = "no_finite_values", Fate.UNDECIDED
    TARGETS_UNSURE = "targets_unsure", Fate.UNDECIDED
    PARTLY_READ = "partly_read", Fate.UNDECIDED
    SIDE_FILE_UNREAD = "side_file_unread", Fate.UNDECIDED

    PROGRAMS_DIFFER = "programs_differ", Fate.UNDECIDED
    UNKNOWN_CONVERSION = "unknown_conversion", Fate.UNDECIDED
    IN_ANOTHER_FILE = "in_another_file", Fate.UNDECIDED
    NOT_IN_THE_INDEX = "not_in_the_index", Fate.UNDECIDED
    RANK_LACKS_KEYS = "rank_lacks_keys", Fate.UNDECIDED
    RANK_MAY_BE_LOST = "rank_may_be_lost", Fate.UNDECIDED
    PARTS_DO_NOT_JOIN = "parts_do_not_join", Fate.UNDECIDED
    QUERY_GROUPS_UNKNOWN = "query_groups_unknown", Fate.UNDECIDED
    ESTIMATE_UNSURE = "estimate_unsure", Fate.UNDECIDED
    NOT_IN_THE_FINGERPRINT = "not_in_the_fingerprint", Fate.UNDECIDED
    UPDATE_TOO_SMALL = "update_too_small", Fate.UNDECIDED
    LOOKS_CALIBRATED = "looks_calibrated", Fate.UNDECIDED
    TWO_ROUNDINGS = "two_roundings", Fate.UNDECIDED
    WIPED_OUT = "wiped_out", Fate.UNDECIDED
    INCOMPLETE_RECORDING = "incomplete_recording", Fate.UNDECIDED
    RESULT_NOT_RECORDED = "result_not_recorded", Fate.UNDECIDED
    RESULT_MAY_BE_LOST = "result_may_be_lost", Fate.UNDECIDED
    TOO_NOISY = "too_noisy", Fate.UNDECIDED
    MOSTLY_REROUTED = "mostly_rerouted", Fate.UNDECIDED
    TIES_NOT_SHOWN = "ties_not_shown", Fate.UNDECIDED
    OTHER_TOP_TOKENS = "other_top_tokens", Fate.UNDECIDED
    NAN_IN_A_RESULT = "nan_in_a_result", Fate.UNDECIDED
    LEFT_OVER = "left_over", Fate.UNDECIDED
    PRECISION_UNKNOWN = "precision_unknown", Fate.UNDECIDED
    NO_UNTOUCHED_RUN = "no_untouched_run", Fate.UNDECIDED
    PARTLY_PRINTED = "partly_printed", Fate.UNDECIDED
    TEXT_DIFFERS = "text_differs", Fate.UNDECIDED
    TOO_FEW_DIGITS = "too_few_digits", Fate.UNDECIDED
    CURVES_DRIFT = "curves_drift", Fate.UNDECIDED
    SAMPLED = "sampled", Fate.UNDECIDED
    EARLY_TIE = "early_tie", Fate.UNDECIDED
    UNKNOWN_TOKENS = "unknown_tokens", Fate.UNDECIDED
    ROWS_UNKNOWN = "rows_unknown", Fate.UNDECIDED
    ANSWER_NOT_JUDGED = "answer_not_judged", Fate.UNDECIDED
    MAY_BE_A_TIME = "may_be_a_time", Fate.UNDECIDED
    COMPILED_NOT_JUDGED = "compiled_not_judged", Fate.UNDECIDED
    GRADIENT_NOT_JUDGED = "gradient_not_judged", Fate.UNDECIDED

    # Of a training run.
    ANOMALY = "anomaly", Fate.DIFFERS, Form.SILENT
    AGAINST_FROZEN = "against_frozen", Fate.DIFFERS, Form.SILENT
    TOO_LITTLE_PAST = "too_little_past", Fate.UNDECIDED
    NOT_A_CHECKPOINT = "not_a_checkpoint", Fate.UNDECIDED
    ORDER_UNKNOWN = "order_unknown", Fate.UNDECIDED
    NO_WEIGHTS = "no_weights", Fate.UNDECIDED
    CODES_CHANGED = "codes_changed", Fate.UNDECIDED
    REPLICAS_DIFFER = "replicas_differ", Fate.UNDECIDED
    ONLY_THE_GATE = "only_the_gate", Fate.EXCUSED  # --frozen on a single move
    NOT_A_WEIGHT = "not_a_weight", Fate.HARMLESS, Form.SILENT

    # For information.
    NO_TENSORS = "no_tensors", None, Form.SKIPPED
    NOTE = "note", None
    REVISION_UNCHECKED = "revision_unchecked", None
    RUINED = "ruined", None
    ONE_SHARD = "one_shard", None
    ATTRIBUTES_LEFT_OUT = "attributes_left_out", None
    IDLE_OPTION = "idle_option", None
    INFERRED = "inferred", None
    PAIRED = "paired", None  # how keys found their partners, which a long report omits
    KNOWN_LAYOUT = "known_layout", None
    CAUSE = "cause", None, Form.CAUSE
    NEXT_STEP = "next_step", None, Form.SUGGESTION
    LOOKS_SURPLUS = "looks_surplus", None, Form.SUGGESTION  # tied copies, computed buffers
    LOOKS_SHARDED = "looks_sharded", None, Form.SUGGESTION
    LOOKS_QUANTIZED = "looks_quantized", None, Form.SUGGESTION
