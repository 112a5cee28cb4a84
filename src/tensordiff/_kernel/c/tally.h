/* Every statistic of a pair in one pass.
 *
 * The plain loop takes all values for finite. At the first block where they are not, the work
 * starts again with a loop that masks them. Overflow leaves a sum that is not finite, and the
 * caller then turns to NumPy.
 */

#define RELATIVE_FLOOR 1e-6

typedef struct {
    Vector min_abs, sum_abs, squares_abs, max_rel, sum_rel, excess;
    Vector sum_e, sum_a, squares_e, squares_a, dot, peak;
} NAME(Sums);

typedef struct {
    double max_abs, mismatched, nonfinite;
} NAME(BlockSums);

/* `masked` and `identical` are constants, so that each use becomes a loop without branches. */
TARGET INLINE NAME(BlockSums) NAME(tally_block)(
    const Pair *pair, const double *expected, const double *actual, size_t count, double shift,
    const int masked, const int identical, NAME(Sums) *sums
) {
    const Vector rtol = SPLAT(pair->rtol), atol = SPLAT(pair->atol);
    Vector max_abs = {0}, mismatched = {0}, nonfinite = {0};
    NAME(Sums) s = *sums;
    for (size_t i = 0; i < count; i += LANES) {
        Vector e = AT(expected + i), a = identical ? e : AT(actual + i);
        Mask finite = FINITE(e) & FINITE(a);
        if (masked) e = KEEP(finite, e), a = KEEP(finite, a), nonfinite += ONES(~finite);
        Vector size = ABS(e);
        s.sum_e += e;
        s.squares_e = MULTIPLY_ADD(e, e, s.squares_e);
        s.peak = MAX(s.peak, size);
        if (identical) continue;
        Vector error = ABS(a - e), allowed = rtol * size;
        Vector relative = error / (size + RELATIVE_FLOOR), centred = error - shift;
        if (masked) centred = KEEP(finite, centred);
        mismatched = COUNT_GREATER(error, atol + allowed, mismatched);
        max_abs = MAX(max_abs, error);
        s.min_abs = MIN(s.min_abs, masked ? SELECT(finite, error, s.min_abs) : error);
        s.excess = MAX(s.excess, error - allowed);
        s.sum_abs += error;
        s.squares_abs = MULTIPLY_ADD(centred, centred, s.squares_abs);
        s.max_rel = MAX(s.max_rel, relative);
        s.sum_rel += relative;
        s.sum_a += a;
        s.squares_a = MULTIPLY_ADD(a, a, s.squares_a);
        s.dot = MULTIPLY_ADD(e, a, s.dot);
    }
    *sums = s;
    return (NAME(BlockSums)){MAX_OF(max_abs), SUM_OF(mismatched), SUM_OF(nonfinite)};
}

/* Adds a block's NaNs and infinities to the tally. Returns how many of them match. */
TARGET static double NAME(count_nonfinite)(
    const Pair *pair, const double *expected, const double *actual, size_t count, Tally *t
) {
    Vector e_nan = {0}, a_nan = {0}, e_inf = {0}, a_inf = {0}, matched = {0}, peak = {0};
    const Mask equal_nan = (Mask){0} - !!pair->equal_nan;
    for (size_t i = 0; i < count; i += LANES) {
        Vector e = AT(expected + i), a = AT(actual + i);
        if (!ANY_GREATER(ONES(~(FINITE(e) & FINITE(a))), SPLAT(0.0))) continue;
        Mask e_is_nan = (Mask)(e != e), a_is_nan = (Mask)(a != a);
        Mask e_is_inf = (Mask)(ABS(e) == INFINITY);
        e_nan += ONES(e_is_nan);
        a_nan += ONES(a_is_nan);
        e_inf += ONES(e_is_inf);
        a_inf += ONES(ABS(a) == INFINITY);
        matched += ONES((e_is_inf & (Mask)(e == a)) | (e_is_nan & a_is_nan & equal_nan));
        peak = MAX(peak, KEEP(FINITE(e), ABS(e)));
    }
    t->expected_nan += SUM_OF(e_nan);
    t->actual_nan += SUM_OF(a_nan);
    t->expected_inf += SUM_OF(e_inf);
    t->actual_inf += SUM_OF(a_inf);
    t->peak = fmax(t->peak, MAX_OF(peak));
    return SUM_OF(matched);
}

/* The first pair of a block that fails; or with an `error` of 0 or more, that is so far apart. */
TARGET static Witness NAME(witness)(const Pair *pair, size_t start, double error) {
    SCRATCH(e);
    SCRATCH(a);
    size_t count = smaller(BLOCK, pair->count - start), i = 0;
    DECODE(&pair->expected, start, count, 0, e);
    DECODE(&pair->actual, start, count, 0, a);
    while (i + 1 < count && !(error < 0 ? fails(pair, e[i], a[i]) : fabs(a[i] - e[i]) == error)) i++;
    return (Witness){start + i, e[i], a[i]};
}

/* Returns 0 if it is not `masked` and met a value that is not finite. */
TARGET INLINE int NAME(tally_blocks)(const Pair *pair, int masked, const int identical, Tally *t) {
    SCRATCH(e);
    SCRATCH(own_a);
    const double *a = identical ? e : own_a;
    NAME(Sums) s = {.min_abs = SPLAT(identical ? 0.0 : INFINITY)};
    size_t worst_block = 0, failing_block = 0;
    *t = (Tally){0};
    for (size_t start = 0; start < pair->count; start += BLOCK) {
        size_t count = smaller(BLOCK, pair->count - start), padding = -count % LANES;
        /* Infinity on both sides is masked, and passes. */
        DECODE(&pair->expected, start, count, INFINITY, e);
        if (!identical) DECODE(&pair->actual, start, count, INFINITY, own_a);
        for (size_t i = 0; !t->finite && i < count; i++)
            if (isfinite(t->shift = fabs(a[i] - e[i]))) break;
        if (!isfinite(t->shift)) t->shift = 0;
        NAME(BlockSums) block;
        if (masked || padding) {
            block = NAME(tally_block)(pair, e, a, count, t->shift, 1, identical, &s);
        } else {
            block = NAME(tally_block)(pair, e, a, count, t->shift, 0, identical, &s);
            if (!isfinite(SUM_OF(s.sum_e + s.sum_a))) return 0;
        }
        if (block.nonfinite > padding) {
            double unmatched = block.nonfinite - NAME(count_nonfinite)(pair, e, a, count, t);
            t->expected_inf -= padding, t->actual_inf -= padding;
            t->nonfinite_mismatched += unmatched;
            block.mismatched += unmatched;
        }
        if (!t->mismatched) failing_block = start;
        if (!t->finite || block.max_abs > t->max_abs) worst_block = start, t->max_abs = block.max_abs;
        t->mismatched += block.mismatched;
        t->finite += count + padding - block.nonfinite;
    }
    t->min_abs = -MAX_OF(-s.min_abs);
    t->sum_abs = SUM_OF(s.sum_abs);
    t->squares_abs = SUM_OF(s.squares_abs);
    t->max_rel = MAX_OF(s.max_rel);
    t->sum_rel = SUM_OF(s.sum_rel);
    t->excess = MAX_OF(s.excess);
    t->sum_expected = SUM_OF(s.sum_e);
    t->squares_expected = SUM_OF(s.squares_e);
    t->sum_actual = identical ? t->sum_expected : SUM_OF(s.sum_a);
    t->squares_actual = identical ? t->squares_expected : SUM_OF(s.squares_a);
    t->dot = identical ? t->squares_expected : SUM_OF(s.dot);
    t->peak = fmax(t->peak, MAX_OF(s.peak));
    if (t->finite) t->worst = NAME(witness)(pair, worst_block, t->max_abs);
    if (t->mismatched) t->first_mismatch = NAME(witness)(pair, failing_block, -1);
    return 1;
}

TARGET static void NAME(tally)(const Pair *pair, Tally *t) {
    const Values *e = &pair->expected, *a = &pair->actual;
    int identical = e->type == a->type && (e->type != CODED || e->table == a->table) &&
                    !memcmp(e->data, a->data, pair->count * WIDTHS[e->type]);
    for (int masked = 0, done = 0; !done; masked = 1)
        done = identical ? NAME(tally_blocks)(pair, masked, 1, t)
                         : NAME(tally_blocks)(pair, masked, 0, t);
}
