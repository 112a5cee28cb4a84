/* Every statistic of a pair in one pass.
 *
 * A block goes through two loops, since one would have more running sums than there are
 * registers. Overflow leaves a sum that is not finite, and the caller then turns to NumPy.
 */

typedef struct {
    Vector sum_e, sum_a, squares_e, squares_a, dot, peak, min_abs, squares_abs;
} NAME(ValueSums);

typedef struct {
    Vector sum_abs, max_rel, sum_rel, excess;
} NAME(ErrorSums);

/* Counts, as the sums of masks: each lane that holds is -1. */
typedef struct {
    Mask pairs, unmatched, e_nan, a_nan, e_inf, a_inf;
    Vector peak;
} NAME(NonFinite);

TARGET INLINE double NAME(count_of)(Mask sums) {
    int64_t count = 0;
    for (int lane = 0; lane < LANES; lane++) count -= sums[lane];
    return count;
}

/* Counts the pairs that are not finite on both sides, and returns which are. */
TARGET INLINE Mask NAME(set_aside)(Vector e, Vector a, int equal_nan, NAME(NonFinite) *n) {
    Mask finite = FINITE(e) & FINITE(a), e_nan = (Mask)(e != e), a_nan = (Mask)(a != a);
    n->pairs += ~finite;
    n->unmatched += ~(finite | (Mask)(e == a) | (e_nan & a_nan & -(int64_t)equal_nan));
    n->e_nan += e_nan;
    n->a_nan += a_nan;
    n->e_inf += (Mask)(ABS(e) == INFINITY);
    n->a_inf += (Mask)(ABS(a) == INFINITY);
    n->peak = MAX(n->peak, KEEP(FINITE(e), ABS(e)));
    return finite;
}

/* Leaves |e| in `sizes` and |a - e| in `errors`; both are 0 for a pair that is set aside. */
TARGET INLINE void NAME(add_values)(
    NAME(Block) block, const int e_type, const int a_type, size_t count, int equal_nan,
    double shift, NAME(ValueSums) *sums, NAME(NonFinite) *nonfinite, double *sizes, double *errors
) {
    NAME(ValueSums) s = *sums;
    for (size_t i = 0; i < count; i += LANES) {
        Vector e = LOAD(block.expected, e_type, i), a = LOAD(block.actual, a_type, i);
        Vector error = ABS(a - e), centred = error - shift;
        if (__builtin_expect(ALL_AT_MOST(error, SPLAT(DBL_MAX)), 1)) {
            s.min_abs = MIN(s.min_abs, error);
        } else {
            Mask finite = NAME(set_aside)(e, a, equal_nan, nonfinite);
            s.min_abs = MIN(s.min_abs, SELECT(finite, error, s.min_abs));
            e = KEEP(finite, e), a = KEEP(finite, a);
            error = KEEP(finite, error), centred = KEEP(finite, centred);
        }
        Vector size = ABS(e);
        AT(sizes + i) = size, AT(errors + i) = error;
        s.sum_e += e;
        s.sum_a += a;
        s.squares_e = MULTIPLY_ADD(e, e, s.squares_e);
        s.squares_a = MULTIPLY_ADD(a, a, s.squares_a);
        s.dot = MULTIPLY_ADD(e, a, s.dot);
        s.squares_abs = MULTIPLY_ADD(centred, centred, s.squares_abs);
        s.peak = MAX(s.peak, size);
    }
    *sums = s;
}

/* The same for two sides of identical bytes. */
TARGET INLINE void NAME(add_identical)(
    NAME(Block) block, const int type, const int same_type, size_t count, int equal_nan,
    NAME(ValueSums) *sums, NAME(NonFinite) *nonfinite
) {
    Vector sum = sums->sum_e, squares = sums->squares_e, peak = sums->peak;
    for (size_t i = 0; i < count; i += LANES) {
        Vector e = LOAD(block.expected, type, i), size = ABS(e);
        if (__builtin_expect(!ALL_AT_MOST(size, SPLAT(DBL_MAX)), 0))
            e = KEEP(NAME(set_aside)(e, e, equal_nan, nonfinite), e), size = ABS(e);
        sum += e;
        squares = MULTIPLY_ADD(e, e, squares);
        peak = MAX(peak, size);
    }
    *sums = (NAME(ValueSums)){
        .sum_e = sum, .sum_a = sum, .squares_e = squares, .squares_a = squares, .dot = squares,
        .peak = peak,
    };
}

/* Returns how many pairs fail, and leaves the block's largest error in `largest`. */
TARGET INLINE double NAME(add_errors)(
    const Pair *pair, const double *sizes, const double *errors, size_t count,
    NAME(ErrorSums) *sums, double *largest
) {
    const Vector rtol = SPLAT(pair->rtol), atol = SPLAT(pair->atol);
    NAME(ErrorSums) s = *sums;
    Vector max_abs = {0};
    Mask failing = {0};
    for (size_t i = 0; i < count; i += LANES) {
        Vector size = AT(sizes + i), error = AT(errors + i), allowed = rtol * size;
        Vector relative = error / (size + RELATIVE_FLOOR);
        failing += (Mask)(error > atol + allowed);
        max_abs = MAX(max_abs, error);
        s.excess = MAX(s.excess, error - allowed);
        s.sum_abs += error;
        s.max_rel = MAX(s.max_rel, relative);
        s.sum_rel += relative;
    }
    *sums = s;
    *largest = MAX_OF(max_abs);
    return NAME(count_of)(failing);
}

/* What the quick blocks have added up to. */
typedef struct {
    NAME(Quick) sums;
    NAME(Scrubbed) nonfinite;
    double centred_squares;
    int had_nonfinite; /* the last block; so the next is likely to */
} NAME(QuickTotal);

/* Whether the block could be added. `excess` is the largest so far, and `min_abs` the least. */
TARGET INLINE int NAME(add_quickly)(
    const Pair *pair, size_t start, int identical, double shift, double excess, double min_abs,
    NAME(QuickTotal) *total, NAME(Quick) *q
) {
    NAME(Scrubbed) n = {0};
    int is_done = !total->had_nonfinite && NAME(quick_block)(pair, start, identical, NULL, q);
    if (!is_done && (total->had_nonfinite || !isfinite(q->squares_e + q->squares_d))) {
        is_done = NAME(quick_block)(pair, start, identical, &n, q);
        total->had_nonfinite = n.pairs > 0 || !is_done;
    }
    /* The zeros that stand for NaN would pass for the least error. */
    if (!is_done || (n.pairs && !identical && min_abs > 0)) return 0;
    /* A verdict can hang on the excess, so a new record is worked out in float64. */
    if (pair->rtol && q->excess > excess) return 0;

    NAME(Quick) *s = &total->sums;
    s->sum_e += q->sum_e, s->sum_d += q->sum_d, s->sum_abs += q->sum_abs, s->sum_rel += q->sum_rel;
    s->squares_e += q->squares_e, s->squares_d += q->squares_d, s->product_ed += q->product_ed;
    s->peak = larger(s->peak, larger(q->peak, n.peak)), s->max_rel = larger(s->max_rel, q->max_rel);
    total->centred_squares += q->squares_d + shift * (shift * (BLOCK - n.pairs) - 2 * q->sum_abs);
    NAME(Scrubbed) *all = &total->nonfinite;
    all->pairs += n.pairs, all->unmatched += n.unmatched;
    all->e_nan += n.e_nan, all->a_nan += n.a_nan, all->e_inf += n.e_inf, all->a_inf += n.a_inf;
    return 1;
}

enum { NAME(FAILING) = -1, NAME(FINITE_PAIR) = -2, NAME(WORST) = -3 };

/* The first pair of a block that fails, or is finite, or has the largest error. */
TARGET static Witness NAME(witness)(const Pair *pair, size_t start, int wanted) {
    SCRATCH(e);
    SCRATCH(a);
    size_t count = smaller(BLOCK, pair->count - start), i = 0;
    DECODE(&pair->expected, start, count, 0, e);
    DECODE(&pair->actual, start, count, 0, a);
    double largest = 0;
    for (size_t j = 0; wanted == NAME(WORST) && j < count; j++)
        if (isfinite(a[j] - e[j]) && fabs(a[j] - e[j]) > largest) largest = fabs(a[j] - e[j]);
    for (; i + 1 < count; i++) {
        double error = fabs(a[i] - e[i]);
        if (wanted == NAME(FAILING)       ? fails(pair, e[i], a[i])
            : wanted == NAME(FINITE_PAIR) ? isfinite(error)
                                          : error == largest)
            break;
    }
    return (Witness){start + i, e[i], a[i]};
}

TARGET static void NAME(tally)(const Pair *pair, Tally *t) {
    SCRATCH(e);
    SCRATCH(a);
    const Values *first = &pair->expected, *second = &pair->actual;
    const int identical = first->type == second->type && first->table == second->table &&
                          !memcmp(first->data, second->data, pair->count * WIDTHS[first->type]);
    NAME(ValueSums) values = {.min_abs = SPLAT(INFINITY)};
    NAME(ErrorSums) errors = {{0}};
    NAME(NonFinite) nonfinite = {{0}};
    NAME(QuickTotal) quick = {{0}};
    NAME(Quick) q;
    const int may_be_quick = NAME(suits_quick_tally)(pair);
    double excess = 0, min_abs = INFINITY, set_aside = 0, unmatched = 0;
    size_t worst_block = 0, failing_block = 0, padding = -pair->count % LANES;
    double finite_mismatched = 0;
    *t = (Tally){0};
    for (size_t start = 0; start < pair->count; start += BLOCK) {
        size_t count = smaller(BLOCK, pair->count - start), end = start + count + -count % LANES;
        double largest = 0;
        if (!t->finite && !identical) {
            Witness one = NAME(witness)(pair, start, NAME(FINITE_PAIR));
            t->shift = isfinite(one.actual - one.expected) ? fabs(one.actual - one.expected) : 0;
        }
        if (may_be_quick && count == BLOCK &&
            NAME(add_quickly)(pair, start, identical, t->shift, excess, min_abs, &quick, &q)) {
            finite_mismatched += q.failing, largest = q.max_abs;
            min_abs = lesser(min_abs, q.min_abs);
        } else {
            /* The padding is infinity on both sides, which is set aside and matches. */
            NAME(Block) block = NAME(block)(pair, start, count, INFINITY, e, a);
            if (identical) {
                FOR_ITS_TYPES(block, NAME(add_identical), count, pair->equal_nan, &values, &nonfinite)
            } else {
                FOR_ITS_TYPES(block, NAME(add_values), count, pair->equal_nan, t->shift, &values, &nonfinite, e, a)
                finite_mismatched += NAME(add_errors)(pair, e, a, count, &errors, &largest);
            }
            excess = MAX_OF(errors.excess), min_abs = lesser(min_abs, -MAX_OF(-values.min_abs));
            set_aside = NAME(count_of)(nonfinite.pairs), unmatched = NAME(count_of)(nonfinite.unmatched);
        }
        if (!t->mismatched) failing_block = start;
        if (!t->finite || largest > t->max_abs) worst_block = start, t->max_abs = largest;
        t->nonfinite_mismatched = unmatched + quick.nonfinite.unmatched;
        t->mismatched = finite_mismatched + t->nonfinite_mismatched;
        t->finite = end - set_aside - quick.nonfinite.pairs;
    }
    const NAME(Quick) *s = &quick.sums;
    t->sum_expected = SUM_OF(values.sum_e) + s->sum_e;
    t->sum_actual = SUM_OF(values.sum_a) + (s->sum_e + s->sum_d);
    t->squares_expected = SUM_OF(values.squares_e) + s->squares_e;
    t->squares_actual = SUM_OF(values.squares_a) + (s->squares_e + 2 * s->product_ed + s->squares_d);
    t->dot = SUM_OF(values.dot) + (s->squares_e + s->product_ed);
    t->peak = larger(MAX_OF(MAX(values.peak, nonfinite.peak)), s->peak);
    t->min_abs = min_abs;
    t->squares_abs = SUM_OF(values.squares_abs) + quick.centred_squares;
    t->sum_abs = SUM_OF(errors.sum_abs) + s->sum_abs;
    t->max_rel = larger(MAX_OF(errors.max_rel), s->max_rel);
    t->sum_rel = SUM_OF(errors.sum_rel) + s->sum_rel;
    t->expected_nan = NAME(count_of)(nonfinite.e_nan) + quick.nonfinite.e_nan;
    t->actual_nan = NAME(count_of)(nonfinite.a_nan) + quick.nonfinite.a_nan;
    t->expected_inf = NAME(count_of)(nonfinite.e_inf) + quick.nonfinite.e_inf - padding;
    t->actual_inf = NAME(count_of)(nonfinite.a_inf) + quick.nonfinite.a_inf - padding;
    if (t->finite) t->worst = NAME(witness)(pair, worst_block, NAME(WORST));
    if (t->finite && isfinite(t->max_abs)) t->max_abs = fabs(t->worst.actual - t->worst.expected);
    t->excess = pair->rtol ? excess : t->max_abs;
    if (t->mismatched) t->first_mismatch = NAME(witness)(pair, failing_block, NAME(FAILING));
}
