/* The range, moments and histogram of one array's finite values. */

/* Adds a whole block of 16-bit floats, unless it holds a value that is extreme or not finite. */
TARGET INLINE int NAME(add_halves_to_spread)(const char *data, const int type, Spread *s) {
    const Singles shift = SPLAT_SINGLE(s->shift);
    Singles sum = {0}, squares = {0}, least = shift, most = shift;
    SingleMask zeros = {0};
    for (size_t step = 0; step < BLOCK; step += STEP) FOR_BOTH_HALVES {
        Singles value = LOAD_SINGLES(data, type, step, half), centred = value - shift;
        zeros += (SingleMask)(value == 0.0f);
        least = MIN_SINGLES(least, value), most = MAX_SINGLES(most, value);
        sum += centred, squares = MULTIPLY_ADD_SINGLES(centred, centred, squares);
    }
    const double low = -MAX_OF_SINGLES(-least), high = MAX_OF_SINGLES(most);
    const double total = SUM_OF_SINGLES(sum), energy = SUM_OF_SINGLES(squares);
    /* Far from the shift, the variance would be a small difference of large sums. */
    if (!isfinite(energy) || !NAME(is_usual_size)(high - low) || total * total > 0.9 * BLOCK * energy)
        return 0;
    s->finite += BLOCK, s->zeros += NAME(single_count)(zeros);
    s->min = lesser(s->min, low), s->max = larger(s->max, high);
    s->sum += total, s->squares += energy;
    return 1;
}

TARGET INLINE int NAME(add_quickly_to_spread)(const Values *values, size_t start, Spread *s) {
    const char *block = values->data + start * WIDTHS[values->type];
    if (values->type == BFLOAT16) return NAME(add_halves_to_spread)(block, SHUFFLED_BFLOAT16, s);
#ifdef SINGLES_OF_FLOAT16
    if (values->type == FLOAT16) return NAME(add_halves_to_spread)(block, FLOAT16, s);
#endif
    return 0;
}

TARGET static void NAME(spread)(const Values *values, size_t total, Spread *s) {
    SCRATCH(x);
    Vector finite = {0}, nan = {0}, zeros = {0}, sum = {0}, squares = {0};
    Vector least = SPLAT(INFINITY), most = SPLAT(-INFINITY);
    double shift = 0; /* the first finite value; sums around it lose little to cancellation */
    int has_shift = 0;
    Spread quick = {.min = INFINITY, .max = -INFINITY};
    for (size_t start = 0; start < total; start += BLOCK) {
        size_t count = smaller(BLOCK, total - start);
        quick.shift = shift;
        if (has_shift && count == BLOCK && NAME(add_quickly_to_spread)(values, start, &quick)) continue;
        DECODE(values, start, count, INFINITY, x);
        for (size_t i = 0; !has_shift && i < count; i++)
            if ((has_shift = isfinite(x[i]))) shift = x[i];
        for (size_t i = 0; i < count; i += LANES) {
            Vector value = AT(x + i);
            Mask is_finite = FINITE(value);
            Vector centred = KEEP(is_finite, value - shift);
            finite += ONES(is_finite);
            nan += ONES(value != value);
            zeros += ONES(value == 0.0);
            least = MIN(least, SELECT(is_finite, value, SPLAT(INFINITY)));
            most = MAX(most, SELECT(is_finite, value, SPLAT(-INFINITY)));
            sum += centred;
            squares = MULTIPLY_ADD(centred, centred, squares);
        }
    }
    *s = (Spread){
        .finite = SUM_OF(finite) + quick.finite, .nan = SUM_OF(nan),
        .zeros = SUM_OF(zeros) + quick.zeros,
        .min = lesser(-MAX_OF(-least), quick.min), .max = larger(MAX_OF(most), quick.max),
        .shift = shift, .sum = SUM_OF(sum) + quick.sum, .squares = SUM_OF(squares) + quick.squares,
    };
}

/* `counts` has one more place than there are bins, for what is not finite. */
TARGET static void NAME(bin)(
    const Values *values, size_t total, double low, double high, size_t bins, int64_t *counts
) {
    SCRATCH(x);
    const double half_range = high / 2 - low / 2 ? high / 2 - low / 2 : 1;
    for (size_t start = 0; start < total; start += BLOCK) {
        size_t count = smaller(BLOCK, total - start);
        DECODE(values, start, count, 0, x);
        for (size_t i = 0; i < count; i += LANES) {
            Vector place = (AT(x + i) * 0.5 - low / 2) / half_range * (double)bins;
            place = MIN(MAX(place, SPLAT(0.0)), SPLAT(bins - 1));
            AT(x + i) = SELECT(FINITE(AT(x + i)), place, SPLAT(bins));
        }
        for (size_t i = 0; i < count; i++) counts[(int32_t)x[i]]++;
    }
}
