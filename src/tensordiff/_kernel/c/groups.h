/* The figures of each short run of a pair, by which a quantization is judged. */

TARGET INLINE void NAME(add_groups)(
    NAME(Block) block, const int e_type, const int a_type, size_t count, size_t length,
    size_t groups, double *out
) {
    for (size_t start = 0; start < count; start += length, out++) {
        Vector error = {0}, energy = {0}, e_peak = {0}, a_peak = {0}, worst = {0};
        for (size_t i = start; i < start + length; i += LANES) {
            Vector e = LOAD(block.expected, e_type, i), a = LOAD(block.actual, a_type, i);
            error = MULTIPLY_ADD(a - e, a - e, error);
            energy = MULTIPLY_ADD(e, e, energy);
            e_peak = MAX(e_peak, ABS(e));
            a_peak = MAX(a_peak, ABS(a));
            worst = MAX(worst, ABS(a - e));
        }
        out[0] = SUM_OF(error), out[groups] = SUM_OF(energy);
        out[2 * groups] = MAX_OF(worst);
        out[3 * groups] = MAX_OF(e_peak), out[4 * groups] = MAX_OF(a_peak);
    }
}

/* Five rows of `out`: (a - e)², e², and the largest |a - e|, |e| and |a|. All values are finite,
 * and `length` is a multiple of 8 that divides BLOCK and the count. */
TARGET static void NAME(group_sums)(const Pair *pair, size_t length, double *out) {
    SCRATCH(e);
    SCRATCH(a);
    for (size_t start = 0; start < pair->count; start += BLOCK) {
        size_t count = smaller(BLOCK, pair->count - start);
        NAME(Block) block = NAME(block)(pair, start, count, 0, e, a);
        FOR_ITS_TYPES(block, NAME(add_groups), count, length, pair->count / length, out + start / length)
    }
}
