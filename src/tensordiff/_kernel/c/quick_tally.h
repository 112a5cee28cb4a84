/* The tally of one whole block in float32. It declines any block for which that could change a
 * verdict or spoil a figure, and tally.h then takes that block in float64. */

#define RELATIVE_FLOOR 1e-6
/* Eight roundings of float32: more than an error and its limit can be off together. */
#define MARGIN 0x1p-21
/* A block with more vectors that hold NaN or infinity is quicker in float64. */
#define MOST_SCRUBBED 16

typedef struct {
    double sum_e, sum_d, squares_e, squares_d, product_ed, peak; /* d is a - e */
    double sum_abs, min_abs, max_abs, sum_rel, max_rel;
    double excess; /* no less than the true one */
    double failing, maybe_failing;
} NAME(Quick);

/* The pairs of a block that are not finite on both sides. */
typedef struct {
    int64_t pairs, unmatched, e_nan, a_nan, e_inf, a_inf;
    double peak;
} NAME(Scrubbed);

TARGET INLINE double NAME(single_count)(SingleMask sums) {
    int32_t count = 0;
    for (int lane = 0; lane < SINGLE_LANES; lane++) count -= sums[lane];
    return count;
}

/* Leaves |e| in `sizes` and |a - e| in `errors`. */
TARGET INLINE void NAME(quick_values)(
    NAME(Block) block, const int e_type, const int a_type, NAME(Quick) *q, float *sizes, float *errors
) {
    Singles sum_e = {0}, sum_d = {0}, squares_e = {0}, squares_d = {0}, product = {0};
    Singles peak = {0}, sum_abs = {0}, max_abs = {0}, min_abs = SPLAT_SINGLE(INFINITY);
    for (size_t step = 0; step < BLOCK; step += STEP) FOR_BOTH_HALVES {
        const size_t i = step + half * SINGLE_LANES;
        Singles e = LOAD_SINGLES(block.expected, e_type, step, half);
        Singles d = LOAD_SINGLES(block.actual, a_type, step, half) - e;
        Singles size = ABS_SINGLES(e), error = ABS_SINGLES(d);
        SINGLES_AT(sizes + i) = size, SINGLES_AT(errors + i) = error;
        sum_e += e, sum_d += d, sum_abs += error;
        squares_e = MULTIPLY_ADD_SINGLES(e, e, squares_e);
        squares_d = MULTIPLY_ADD_SINGLES(d, d, squares_d);
        product = MULTIPLY_ADD_SINGLES(e, d, product);
        peak = MAX_SINGLES(peak, size);
        max_abs = MAX_SINGLES(max_abs, error), min_abs = MIN_SINGLES(min_abs, error);
    }
    q->sum_e = SUM_OF_SINGLES(sum_e), q->sum_d = SUM_OF_SINGLES(sum_d);
    q->squares_e = SUM_OF_SINGLES(squares_e), q->squares_d = SUM_OF_SINGLES(squares_d);
    q->product_ed = SUM_OF_SINGLES(product), q->sum_abs = SUM_OF_SINGLES(sum_abs);
    q->peak = MAX_OF_SINGLES(peak);
    q->max_abs = MAX_OF_SINGLES(max_abs), q->min_abs = -MAX_OF_SINGLES(-min_abs);
}

/* The same for two sides of identical bytes. */
TARGET INLINE void NAME(quick_identical)(
    NAME(Block) block, const int type, const int same_type, NAME(Quick) *q
) {
    Singles sum[2] = {{0}}, squares[2] = {{0}}, peak = {0}; /* so that neither waits for the other */
    for (size_t step = 0; step < BLOCK; step += STEP) FOR_BOTH_HALVES {
        Singles e = LOAD_SINGLES(block.expected, type, step, half);
        sum[half] += e;
        squares[half] = MULTIPLY_ADD_SINGLES(e, e, squares[half]);
        peak = MAX_SINGLES(peak, ABS_SINGLES(e));
    }
    q->sum_e = SUM_OF_SINGLES(sum[0] + sum[1]);
    q->squares_e = SUM_OF_SINGLES(squares[0] + squares[1]);
    q->peak = MAX_OF_SINGLES(peak);
}

/* Holds each error against a limit a little above the true one, and against one a little below.
 * A float and one that is not negative compare as their bits do, which is quicker. */
TARGET INLINE void NAME(quick_errors)(
    const Pair *pair, const float *sizes, const float *errors, NAME(Quick) *q
) {
    const double atol = fabs(pair->atol); /* it may be -0 */
    const Singles less_rtol = SPLAT_SINGLE(-pair->rtol * (1 - MARGIN));
    const Singles more_rtol = SPLAT_SINGLE(-pair->rtol * (1 + MARGIN));
    const Singles less_atol = SPLAT_SINGLE(atol * (1 - MARGIN));
    const Singles more_atol = SPLAT_SINGLE(atol * (1 + MARGIN));
    Singles sum_rel[2] = {{0}}, max_rel = {0}, excess = {0};
    SingleMask failing = {0}, maybe_failing = {0};
    for (size_t step = 0; step < BLOCK; step += STEP) FOR_BOTH_HALVES {
        const size_t i = step + half * SINGLE_LANES;
        Singles size = SINGLES_AT(sizes + i), error = SINGLES_AT(errors + i);
        Singles relative = error / (size + (float)RELATIVE_FLOOR);
        Singles at_most = MULTIPLY_ADD_SINGLES(less_rtol, size, error);
        maybe_failing += (SingleMask)at_most > (SingleMask)less_atol;
        failing += (SingleMask)MULTIPLY_ADD_SINGLES(more_rtol, size, error) > (SingleMask)more_atol;
        excess = MAX_SINGLES(excess, at_most);
        sum_rel[half] += relative, max_rel = MAX_SINGLES(max_rel, relative);
    }
    q->sum_rel = SUM_OF_SINGLES(sum_rel[0] + sum_rel[1]), q->max_rel = MAX_OF_SINGLES(max_rel);
    q->excess = MAX_OF_SINGLES(excess) * (1 + MARGIN);
    q->failing = NAME(single_count)(failing), q->maybe_failing = NAME(single_count)(maybe_failing);
}

TARGET static void NAME(scrub_vector)(const Pair *pair, float *e, float *a, NAME(Scrubbed) *n) {
    for (int lane = 0; lane < SINGLE_LANES; lane++) {
        if (isfinite(e[lane]) && isfinite(a[lane])) continue;
        n->pairs++;
        n->unmatched += fails(pair, e[lane], a[lane]);
        n->e_nan += !!isnan(e[lane]), n->a_nan += !!isnan(a[lane]);
        n->e_inf += !!isinf(e[lane]), n->a_inf += !!isinf(a[lane]);
        if (isfinite(e[lane]) && fabs(e[lane]) > n->peak) n->peak = fabs(e[lane]);
        e[lane] = a[lane] = 0;
    }
}

/* Copies the block into `e` and `a`, and lists the vectors that may not be finite. */
TARGET INLINE void NAME(copy_singles)(
    NAME(Block) block, const int e_type, const int a_type, float *e, float *a, uint16_t *places,
    size_t *count
) {
    size_t found = 0;
    for (size_t step = 0; step < BLOCK; step += STEP) FOR_BOTH_HALVES {
        const size_t i = step + half * SINGLE_LANES;
        Singles x = LOAD_SINGLES(block.expected, e_type, step, half);
        Singles y = LOAD_SINGLES(block.actual, a_type, step, half);
        SINGLES_AT(e + i) = x, SINGLES_AT(a + i) = y;
        places[found] = i;
        found += !!ANY_SINGLE((SingleMask)((SingleMask)ABS_SINGLES(y - x) > 0x7f7fffff));
    }
    *count = found;
}

/* Without `scrubbed`, NaN and infinity show in the sums. With it, they are counted and become 0. */
TARGET static int NAME(quick_block)(
    const Pair *pair, size_t start, int identical, NAME(Scrubbed) *scrubbed, NAME(Quick) *q
) {
    SINGLE_SCRATCH(e);
    SINGLE_SCRATCH(a);
    NAME(Block) block = NAME(single_block)(pair, start, BLOCK, e, a);
    *q = (NAME(Quick)){0};
    if (scrubbed) {
        uint16_t places[BLOCK / SINGLE_LANES];
        size_t count;
        FOR_ITS_SINGLES(block, NAME(copy_singles), e, a, places, &count)
        if (count > MOST_SCRUBBED) return 0;
        for (size_t i = 0; i < count; i++) NAME(scrub_vector)(pair, e + places[i], a + places[i], scrubbed);
        block = (NAME(Block)){(const char *)e, (const char *)a, BOTH(FLOAT32, FLOAT32)};
    }
    if (identical) {
        FOR_ITS_SINGLES(block, NAME(quick_identical), q)
    } else {
        FOR_ITS_SINGLES(block, NAME(quick_values), q, e, a)
    }
    if (!isfinite(q->squares_e + q->squares_d)) return 0;
    if (!NAME(is_usual_size)(q->peak) || !NAME(is_usual_size)(q->max_abs)) return 0;
    if (q->max_abs == 0) return 1;
    /* The sums for actual, and the spread of the errors, follow from differences of these. */
    if (8 * (q->squares_e + 2 * q->product_ed + q->squares_d) < q->squares_e) return 0;
    if (q->sum_abs * q->sum_abs > 0.9 * BLOCK * q->squares_d) return 0;
    NAME(quick_errors)(pair, e, a, q);
    return q->failing == q->maybe_failing;
}

/* With a tiny atol beside an rtol, a limit could underflow. */
TARGET INLINE int NAME(suits_quick_tally)(const Pair *pair) {
    const int has_usual_limits = pair->rtol == 0 ? NAME(is_usual_size)(pair->atol)
                                                 : NAME(is_usual_size)(pair->rtol) && pair->atol > 1e-30;
    return NAME(suits_singles)(pair) && has_usual_limits && pair->atol < LARGEST_SINGLE;
}
