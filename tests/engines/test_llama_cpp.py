"""The real llama.cpp against torch, from the recordings that `write.py` made."""

from pathlib import Path

import pytest
from helpers import compare

HERE = Path(__file__).parent


def aligned(run, **options):
    return compare(HERE / "reference", HERE / run, align=True, **options)


@pytest.mark.parametrize(("run", "precision"), [("f16", "float16"), ("q8_0", "int8")])
def test_a_sound_run_passes_in_the_precision_that_its_recording_states(run, precision):
    report = aligned(run)
    assert (report.verdict, report.trace.precision) == ("pass", precision)
    queries = next(e for e in report.entries if e.key == "model.layers.1.self_attn.q_proj.output")
    assert "de-interleaved" in queries.actual.transforms


@pytest.mark.parametrize("run", ["f16_wrong_rope_base", "f16_not_interleaved"])
def test_a_wrong_conversion_is_blamed_on_the_first_attention(run):
    assert aligned(run).first_divergence.module == "model.layers.0.self_attn"


def test_the_layers_of_a_quantized_run_are_ranked(cli):
    added = aligned("q8_0").trace.added_errors
    assert [each.error for each in added] == sorted((each.error for each in added), reverse=True)
    assert added[0].module in cli("compare", HERE / "reference", HERE / "q8_0", "--align").words
    assert aligned("f16").trace.added_errors == ()
