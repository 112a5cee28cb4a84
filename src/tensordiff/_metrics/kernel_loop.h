/* The kernel's loops. kernel.c includes this once for each instruction set. */

#define LANES (sizeof(VECTOR) / sizeof(double))
#define FOLD(total, vector, update)                \
    do {                                           \
        double lanes[LANES];                       \
        VECTOR copy = vector;                      \
        memcpy(lanes, &copy, sizeof lanes);        \
        for (size_t k = 0; k < LANES; k++) {       \
            double lane = lanes[k], old = total;   \
            total = update;                        \
        }                                          \
    } while (0)
#define FOLD_SUM(total, vector) FOLD(total, vector, old + lane)
#define FOLD_MAX(total, vector) FOLD(total, vector, lane > old ? lane : old)
#define FOLD_MIN(total, vector) FOLD(total, vector, lane < old ? lane : old)

TARGET INLINE void NAME(identical)(const Input *in, int type, size_t start, size_t stop, Sums *s) {
    VECTOR sum = SPLAT(0.0), squares = sum, peak = sum;
    for (size_t i = start; i < stop; i += LANES) {
        VECTOR e = NAME(load)(in->expected, type, i);
        sum += e;
        squares = MULTIPLY_ADD(e, e, squares);
        peak = MAX(peak, ABS(e));
    }
    FOLD_SUM(s->sum_expected, sum);
    FOLD_SUM(s->squares_expected, squares);
    FOLD_MAX(s->peak, peak);
    s->sum_actual = s->sum_expected;
    s->dot = s->squares_actual = s->squares_expected;
}

TARGET INLINE void NAME(differing)(
    const Input *in, int expected_type, int actual_type, size_t start, size_t stop, Sums *s
) {
    const VECTOR rtol = SPLAT(in->rtol), atol = SPLAT(in->atol), shift = SPLAT(in->shift);
    const VECTOR zero = SPLAT(0.0);
    VECTOR min_abs = shift, sum_abs = zero, squares_abs = zero, max_rel = zero, sum_rel = zero;
    VECTOR excess = zero, sum_e = zero, sum_a = zero, squares_e = zero, squares_a = zero;
    VECTOR dot = zero, peak = zero;
    for (size_t block = start; block < stop; block += BLOCK) {
        size_t end = stop - block < BLOCK ? stop : block + BLOCK;
        VECTOR max_abs = zero, mismatched = zero;
        for (size_t i = block; i < end; i += LANES) {
            VECTOR e = NAME(load)(in->expected, expected_type, i);
            VECTOR a = NAME(load)(in->actual, actual_type, i);
            VECTOR size = ABS(e), error = ABS(a - e), allowed = rtol * size;
            VECTOR relative = error / (size + SPLAT(RELATIVE_FLOOR)), centred = error - shift;
            mismatched = COUNT_GREATER(error, atol + allowed, mismatched);
            excess = MAX(excess, error - allowed);
            max_abs = MAX(max_abs, error);
            min_abs = MIN(min_abs, error);
            sum_abs += error;
            squares_abs = MULTIPLY_ADD(centred, centred, squares_abs);
            max_rel = MAX(max_rel, relative);
            sum_rel += relative;
            sum_e += e;
            sum_a += a;
            squares_e = MULTIPLY_ADD(e, e, squares_e);
            squares_a = MULTIPLY_ADD(a, a, squares_a);
            dot = MULTIPLY_ADD(e, a, dot);
            peak = MAX(peak, size);
        }
        double earlier_max = s->max_abs;
        if (!s->mismatched) s->first_mismatch = block;
        FOLD_SUM(s->mismatched, mismatched);
        FOLD_MAX(s->max_abs, max_abs);
        if (s->max_abs > earlier_max) s->worst = block;
    }
    FOLD_MIN(s->min_abs, min_abs);
    FOLD_SUM(s->sum_abs, sum_abs);
    FOLD_SUM(s->squares_abs, squares_abs);
    FOLD_MAX(s->max_rel, max_rel);
    FOLD_SUM(s->sum_rel, sum_rel);
    FOLD_MAX(s->excess, excess);
    FOLD_SUM(s->sum_expected, sum_e);
    FOLD_SUM(s->sum_actual, sum_a);
    FOLD_SUM(s->squares_expected, squares_e);
    FOLD_SUM(s->squares_actual, squares_a);
    FOLD_SUM(s->dot, dot);
    FOLD_MAX(s->peak, peak);
}

/* Constant types let the compiler make one branch-free loop for each pair of them. */
TARGET INLINE void NAME(against)(const Input *in, int type, size_t start, size_t stop, Sums *s) {
    if (in->identical) NAME(identical)(in, type, start, stop, s);
    else if (in->actual_type == BFLOAT16) NAME(differing)(in, type, BFLOAT16, start, stop, s);
    else if (in->actual_type == FLOAT16) NAME(differing)(in, type, FLOAT16, start, stop, s);
    else if (in->actual_type == FLOAT32) NAME(differing)(in, type, FLOAT32, start, stop, s);
    else NAME(differing)(in, type, FLOAT64, start, stop, s);
}

TARGET static void NAME(loop)(const Input *in, size_t start, size_t stop, Sums *s) {
    if (in->expected_type == BFLOAT16) NAME(against)(in, BFLOAT16, start, stop, s);
    else if (in->expected_type == FLOAT16) NAME(against)(in, FLOAT16, start, stop, s);
    else if (in->expected_type == FLOAT32) NAME(against)(in, FLOAT32, start, stop, s);
    else NAME(against)(in, FLOAT64, start, stop, s);
}

#undef NAME
#undef TARGET
#undef VECTOR
#undef SPLAT
#undef ABS
#undef MAX
#undef MIN
#undef MULTIPLY_ADD
#undef COUNT_GREATER
