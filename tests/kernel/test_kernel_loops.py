"""Each loop of each kernel against a plain oracle. It needs only NumPy, so it runs emulated too."""

import itertools
import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import tensordiff
from tensordiff._kernel import groups, native, projections, rows, softmax, spread
from tensordiff._kernel.pairs import tally_of
from tensordiff._kernel.tally import Bounds
from tensordiff._tensor import dtypes
from tensordiff._tensor.strides import in_c_order

FLOATS = ["bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
PAIRS = [(name, name) for name in FLOATS + INTEGERS]
PAIRS += [("float32", "bfloat16"), ("float32", "float16"), ("float16", "float32")]
PAIRS += [("float8_e5m2", "float8_e4m3fn"), ("int8", "float32"), ("bool", "bool")]
BOUNDS = Bounds(0.05, 0.01)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=native.AVAILABLE, autouse=True)
def kernel(request, monkeypatch):
    monkeypatch.setattr(native, "IN_USE", request.param)


def accuracy(names):
    """Where a side has 16 bits or fewer, sums are taken in float32."""
    return 1e-6 if any(dtypes.named(name).bits <= 16 for name in names) else 1e-12


def as_values(array, name):
    element = dtypes.named(name)
    return native.Values(
        element, array.astype(getattr(ml_dtypes, name, name)).view(element.storage)
    )


def noisy_pair(names, count, specials=()):
    """Both sides as the kernel takes them, and in float64."""
    generator = np.random.default_rng(count)
    base = generator.standard_normal(count) * 4
    sides = []
    for name in names:
        values = base + 0.2 * generator.standard_normal(count)
        if "float" not in name:
            values = np.abs(np.round(values))
        elif specials:
            values[generator.integers(count, size=1 + count // 50)] = generator.choice(specials)
            values[count // 3] = specials[0]
        sides.append(values.astype(getattr(ml_dtypes, name, name)))
    types = [dtypes.named(name) for name in names]
    stored = [native.Values(t, side.view(t.storage)) for t, side in zip(types, sides, strict=True)]
    return *stored, *(side.astype(np.float64) for side in sides)


@pytest.mark.parametrize("names", PAIRS, ids="-".join)
def test_tally(names):
    for count, specials in itertools.product((1, 9, 1024, 3001), ((), (np.nan, np.inf, -np.inf))):
        first, second, e, a = noisy_pair(names, count, specials)
        for actual, values in ((second, a), (first, e)):
            found = tally_of(first, actual, BOUNDS)
            failing = ~np.isclose(values, e, BOUNDS.rtol, BOUNDS.atol, equal_nan=True)
            finite = np.isfinite(e) & np.isfinite(values)
            assert found.mismatched == failing.sum()
            assert found.nonfinite == (
                *(test(side).sum() for test in (np.isnan, np.isinf) for side in (e, values)),
                (failing & ~finite).sum(),
            )
            assert not failing.any() or found.first_mismatch.position == failing.argmax()
            if finite.any():
                error = np.abs(values - e)[finite]
                assert found.moments.worst.position == np.flatnonzero(finite)[error.argmax()]
                assert found.moments.max_abs == error.max()
                close = partial(pytest.approx, rel=accuracy(names), abs=accuracy(names))
                assert found.moments.min_abs == close(error.min())
                assert found.moments.std_abs == close(error.std())
                assert found.moments.actual_mean == close(values[finite].mean())
                assert found.peak == np.abs(e[np.isfinite(e)]).max()


NARROW = [("bfloat16",) * 2, ("float16",) * 2, ("float32", "bfloat16"), ("float8_e4m3fn",) * 2]
CHANGES = {
    "noise": lambda e, noise: e * (1 + 0.02 * noise),
    "rare noise": lambda e, noise: e * (1 + (noise > 3.5)),
    "offset": lambda e, noise: e + 64 * e.std(),
    "shrunk": lambda e, noise: e / 300,
    "zeros": lambda e, noise: 0 * e,
    "a few NaN": lambda e, noise: np.where(noise > 3, np.nan, e * (1 + 0.02 * noise)),
    "many infinities": lambda e, noise: np.where(noise > 0, np.inf, e + noise),
}


@pytest.mark.parametrize("names", NARROW, ids="-".join)
@pytest.mark.parametrize("change", CHANGES)
def test_narrow_types_get_the_verdicts_and_figures_of_float64(names, change):
    generator = np.random.default_rng(0)
    for size in (1, 1e-25, 1e25) if "bfloat16" in names else (1,):
        base, noise = generator.standard_normal((2, 20_000))
        sides = list(map(as_values, (size * base, CHANGES[change](size * base, noise)), names))
        e, a = (side.decoded().astype(np.float64) for side in sides)
        finite = np.isfinite(a)
        error, e_, a_ = np.abs(a - e)[finite], e[finite], a[finite]
        # Limits on which an element lies exactly, and those just beside them.
        at = int(np.argsort(error)[-len(error) // 3])
        exact = error[at] - 2.0**-7 * abs(e_[at])
        for atol in (max(exact, 1e-9) * factor for factor in (1 - 1e-12, 1, 1 + 1e-12)):
            found = tally_of(*sides, Bounds(2.0**-7, atol))
            assert found.mismatched == (~(np.abs(a - e) <= atol + 2.0**-7 * np.abs(e))).sum()
            assert found.moments.excess == max((error - 2.0**-7 * np.abs(e_)).max(), 0)
        relative, moments = error / (np.abs(e_) + 1e-6), found.moments
        wanted = error.sum(), error.std(), relative.sum(), relative.max(), np.sqrt(np.mean(a_**2))
        figures = (
            moments.sum_abs,
            moments.std_abs,
            moments.sum_rel,
            moments.max_rel,
            moments.actual_rms,
        )
        assert figures == pytest.approx(wanted, rel=1e-6, abs=0)
        if change == "noise":
            cosine = e_ @ a_ / math.sqrt(e_ @ e_) / math.sqrt(a_ @ a_)
            assert 1 - moments.cosine == pytest.approx(1 - cosine, rel=1e-4)


@pytest.mark.parametrize("name", ["bfloat16", "float32", "uint16", "int64", "float8_e5m2"])
@pytest.mark.parametrize(
    ("rows", "width", "outputs"), [(13, 300, 18), (4, 32, 2), (8, 129, 9), (9, 5, 6)]
)
def test_multiply(name, rows, width, outputs):
    values, _, wide, _ = noisy_pair((name, name), rows * width)
    weights, by_column = np.random.default_rng(0).standard_normal((width, outputs)), np.ones(width)
    found = projections.multiply(values, projections.padded_weights(weights), by_column)
    np.testing.assert_allclose(found[:, :outputs], wide.reshape(rows, -1) @ weights, atol=1e-10)
    np.testing.assert_allclose(by_column, 1 + wide.reshape(rows, -1).sum(axis=0), atol=1e-10)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_every_8_bit_pattern_in_a_whole_block(name):
    """Each among ones, so that a NaN or an infinity does not send the others to the slow loop."""
    kind, ones = getattr(ml_dtypes, name), as_values(np.ones(1024), "float32")
    for value in np.arange(256, dtype=np.uint8).view(kind).astype(np.float32):
        block = np.ones(1024, np.float32)
        block[100] = value
        coded = as_values(block, name)
        assert not tally_of(coded, as_values(block, "float32"), Bounds(0.0, 0.0)).mismatched
        assert tally_of(coded, ones, Bounds(0.0, 0.0)).mismatched == (value != 1)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("width", [8, 64, 2056])
def test_a_row_has_the_same_projection_wherever_it_lies(name, width):
    values, _, wide, _ = noisy_pair((name, name), 7 * width, (np.nan, np.inf))
    matrix, generator = np.nan_to_num(wide, posinf=0).reshape(7, width), np.random.default_rng(0)
    down, across = generator.standard_normal(7), generator.standard_normal(width)
    by_row, by_column = projections.project(values, down, across)
    np.testing.assert_allclose(by_row, matrix @ across, atol=1e-10)
    np.testing.assert_allclose(by_column, down @ matrix, atol=1e-10)
    mirrored = values._replace(stored=values.stored.reshape(7, width)[::-1].reshape(-1))
    np.testing.assert_allclose(projections.project(mirrored, down, across)[0], by_row[::-1])


def test_every_half_precision_pattern_and_long_integers():
    for name in ("float16", "bfloat16"):
        values = np.arange(65536, dtype=np.uint16).view(getattr(ml_dtypes, name, name))
        report = tensordiff.compare(
            expected=values.astype(np.float64), actual=values, exact=True, ignore_dtype=True
        )
        assert report.entries[0].status == "equal"
    large = np.full(100, 2**60)
    assert not tensordiff.compare(expected=large, actual=large + (np.arange(100) == 77))


@pytest.mark.parametrize("names", PAIRS[:6] + PAIRS[-6:-3], ids="-".join)
@pytest.mark.parametrize(("length", "phase"), [(3, 2), (8, 0), (64, 16), (1500, 7), (2048, 0)])
def test_row_sums(names, length, phase):
    for specials in ((), (np.nan,)):
        first, second, e, a = noisy_pair(names, 4096, specials)
        found = rows.row_sums(first, second, BOUNDS, tally_of(first, second, BOUNDS), length, phase)
        finite, row = np.isfinite(e) & np.isfinite(a), (phase + np.arange(4096)) // length
        unmatched = np.isnan(e) != np.isnan(a)
        e, a = np.where(finite, e, 0), np.where(finite, a, 0)
        oracle = [np.bincount(row, terms) for terms in (e * e, (a - e) ** 2, e * a, unmatched, e)]
        oracle.append([np.abs(e[row == number]).max() for number in range(row[-1] + 1)])
        np.testing.assert_allclose(
            found.sums.T, oracle, rtol=accuracy(names), atol=100 * accuracy(names)
        )


def test_row_sums_take_two_spellings_of_a_mask_as_equal():
    e, a = np.ones((2, 64), np.float32)
    e[:5], a[:5], a[40] = -np.inf, -10_000, np.inf
    sides = [native.Values(dtypes.named("float32"), side) for side in (e, a)]
    found = rows.row_sums(*sides, BOUNDS, tally_of(*sides, BOUNDS), 32, 0)
    assert found.sums.tolist() == [[27, 0, 27, 0, 27, 1], [31, 0, 31, 1, 31, 1]]


def kl_of(e, a):
    if not (np.isfinite(e.max()) and np.isfinite(a.max())):
        return 0.0 if np.array_equal(e, a, equal_nan=True) else math.nan
    log_p, log_q = (x - x.max() - math.log(math.fsum(np.exp(x - x.max()))) for x in (e, a))
    kept = log_p > -np.inf
    return math.fsum(np.exp(log_p[kept]) * (log_p[kept] - log_q[kept]))


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "float64", "float8_e5m2"])
@pytest.mark.parametrize(("width", "k"), [(2, 2), (8, 5), (77, 1), (128, 20), (129, 5), (2500, 40)])
def test_logits(name, width, k):
    for specials in ((), (-np.inf,), (np.nan, np.inf)):
        first, second, *wide = noisy_pair((name, name), 11 * width, specials)
        found = softmax.row_figures(first, second, width, k)
        for row, (e, a) in enumerate(zip(*(side.reshape(11, -1) for side in wide), strict=True)):
            assert found.kl[row] == pytest.approx(kl_of(e, a), rel=1e-10, abs=1e-13, nan_ok=True)
            if not np.isnan(e + a).any():
                ours, theirs = (np.argsort(-side, kind="stable")[:k] for side in (e, a))
                assert found.same_top1[row] == (ours[0] == theirs[0])
                assert found.shared_top_k[row] == len({*ours} & {*theirs})


@pytest.mark.parametrize("names", PAIRS[:7], ids="-".join)
@pytest.mark.parametrize("width", [1, 5, 64, 1501])
def test_projections(names, width):
    first, second, e, a = noisy_pair(names, 7 * width, (np.nan, np.inf))
    down, across = np.linspace(-1, 2, 7), np.linspace(3, -1, width)
    matrix = np.where(np.isfinite(e), e, 0).reshape(7, width)
    by_row, by_column = projections.project(first, down, across)
    np.testing.assert_allclose(by_row, matrix @ across, atol=1e-9)
    np.testing.assert_allclose(by_column, down @ matrix, atol=1e-9)
    failing = ~np.isclose(a, e, 0.1, 0.6, equal_nan=True).reshape(7, width)
    found = projections.failing_lines(first, second, Bounds(0.1, 0.6), width)
    assert [line.tolist() for line in found] == [failing.any(axis).tolist() for axis in (1, 0)]


@pytest.mark.parametrize("name", FLOATS + INTEGERS)
def test_spread_and_bins(name):
    whole, _, wide, _ = noisy_pair((name, name), 5000)
    assert spread.spread_of(whole)[3:] == pytest.approx(
        ((wide == 0).sum(), wide.min(), wide.max(), wide.mean(), wide.std()), abs=1e-6, rel=1e-6
    )
    first, _, e, _ = noisy_pair((name, name), 2501, (np.nan, -np.inf))
    finite, found = e[np.isfinite(e)], spread.spread_of(first)
    counts = len(finite), np.isnan(e).sum(), np.isinf(e).sum(), (e == 0).sum()
    assert found == pytest.approx(
        (*counts, finite.min(), finite.max(), finite.mean(), finite.std())
    )
    oracle = np.histogram(finite, 16, (-32, 32))[0]
    assert spread.binned(first, -32.0, 32.0, 16).tolist() == oracle.tolist()
    if first.stored.itemsize <= 2:
        codes = np.zeros(256**first.stored.itemsize, np.int64)
        spread.add_code_counts(first.stored, codes)
        present, times = np.unique(
            first.stored.view(f"u{first.stored.itemsize}"), return_counts=True
        )
        assert (codes[present].tolist(), codes.sum()) == (times.tolist(), 2501)


@pytest.mark.parametrize("name", ["uint8", "float16", "int32", "complex64", "complex128"])
def test_a_transposed_copy(name):
    matrix = np.random.default_rng(0).integers(250, size=(70, 131)).astype(name)
    for view in (matrix.T, matrix[3:, 5:].T[None], matrix[::2].T, matrix[:, ::2].T, matrix[:, 1:]):
        assert in_c_order(view).tolist() == list(view.flat)


@pytest.mark.parametrize("names", [names for names in PAIRS if "float" in names[1]], ids="-".join)
@pytest.mark.parametrize("length", [8, 128, 24])
def test_group_sums(names, length):
    first, second, e, a = noisy_pair(names, 3456)
    e, a = e.reshape(-1, length), a.reshape(-1, length)
    wanted = [((a - e) ** 2).sum(1), (e**2).sum(1), *(abs(x).max(1) for x in (a - e, e, a))]
    np.testing.assert_allclose(groups.group_sums(first, second, length, True), wanted, rtol=1e-5)


@pytest.mark.parametrize("table", [None, np.linspace(-1, 1, 256, dtype=np.float32)])
def test_dequantize(table):
    generator = np.random.default_rng(0)
    codes = generator.integers(0, 256, (5, 39), np.uint8)
    zero, scale, offset = terms = generator.standard_normal((3, 15), np.float32)
    wanted = [
        ((code if table is None else table[code]) - zero[at // 13]) * scale[at // 13]
        + offset[at // 13]
        for at, code in enumerate(codes.ravel().tolist())
    ]
    found = groups.dequantize(codes, table, terms)
    np.testing.assert_allclose(found.ravel(), wanted, rtol=1e-6, atol=1e-6)
