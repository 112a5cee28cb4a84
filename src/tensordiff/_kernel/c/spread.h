/* The range, moments and histogram of one array's finite values. */

TARGET static void NAME(spread)(const Values *values, size_t total, Spread *s) {
    SCRATCH(x);
    Vector finite = {0}, nan = {0}, zeros = {0}, sum = {0}, squares = {0};
    Vector least = SPLAT(INFINITY), most = SPLAT(-INFINITY);
    double shift = 0; /* the first finite value; sums around it lose little to cancellation */
    int has_shift = 0;
    for (size_t start = 0; start < total; start += BLOCK) {
        size_t count = smaller(BLOCK, total - start);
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
        .finite = SUM_OF(finite), .nan = SUM_OF(nan), .zeros = SUM_OF(zeros),
        .min = -MAX_OF(-least), .max = MAX_OF(most),
        .shift = shift, .sum = SUM_OF(sum), .squares = SUM_OF(squares),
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
