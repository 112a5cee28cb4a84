/* Sums along the rows of a matrix, and down its columns. */

/* Zeroes what fills a mask or is not finite. Marks what of it the other side does not match, and
 * returns how many fills are spelled differently. */
TARGET static double NAME(scrub)(
    const Pair *pair, const FillLevels *levels, size_t count,
    double *expected, double *actual, double *unmatched
) {
    const Mask equal_nan = (Mask){0} - !!pair->equal_nan;
    Vector respelled = {0};
    for (size_t i = 0; i < count; i += LANES) {
        Vector e = AT(expected + i), a = AT(actual + i);
        Mask fill = (Mask)((e < levels->expected) | (a < levels->actual));
        fill &= (Mask)((e < levels->any) & (a < levels->any));
        fill &= ~(Mask)((ABS(a) == INFINITY) & (e > levels->expected));
        Mask finite = FINITE(e) & FINITE(a);
        Mask same = fill | (Mask)(e == a) | ((Mask)((e != e) & (a != a)) & equal_nan);
        respelled += ONES(fill & (Mask)(e != a));
        AT(unmatched + i) = ONES(~finite & ~same);
        AT(expected + i) = KEEP(finite & ~fill, e);
        AT(actual + i) = KEEP(finite & ~fill, a);
    }
    return SUM_OF(respelled);
}

/* Adds four sums for each row: e², (a - e)², e·a, and unmatched NaN or infinity. The first row
 * has `phase` earlier elements. Without `levels`, all values are finite and none is a fill. */
TARGET static double NAME(row_sums)(
    const Pair *pair, size_t length, size_t phase, const FillLevels *levels, double *row
) {
    SCRATCH(e);
    SCRATCH(a);
    SCRATCH(unmatched);
    double respelled = 0;
    for (size_t start = 0; start < pair->count; start += BLOCK) {
        size_t count = smaller(BLOCK, pair->count - start);
        DECODE(&pair->expected, start, count, 0, e);
        DECODE(&pair->actual, start, count, 0, a);
        if (levels) respelled += NAME(scrub)(pair, levels, count, e, a, unmatched);
        for (size_t i = 0; i < count;) {
            size_t stop = smaller(count, i + length - phase);
            Vector energy = {0}, error = {0}, product = {0}, odd = {0};
            phase += stop - i;
            for (; i + LANES <= stop; i += LANES) {
                Vector x = AT(e + i), y = AT(a + i);
                energy = MULTIPLY_ADD(x, x, energy);
                error = MULTIPLY_ADD(y - x, y - x, error);
                product = MULTIPLY_ADD(x, y, product);
                if (levels) odd += AT(unmatched + i);
            }
            row[0] += SUM_OF(energy), row[1] += SUM_OF(error), row[2] += SUM_OF(product);
            if (levels) row[3] += SUM_OF(odd);
            for (; i < stop; i++) {
                row[0] += e[i] * e[i], row[1] += (a[i] - e[i]) * (a[i] - e[i]), row[2] += e[i] * a[i];
                if (levels) row[3] += unmatched[i];
            }
            if (phase == length) phase = 0, row += 4;
        }
    }
    return respelled;
}

TARGET static void NAME(project_block)(
    const double *x, size_t start, size_t count, const Projection *p
) {
    size_t row = start / p->width, column = start % p->width;
    for (size_t i = 0; i < count; row++, column = 0) {
        size_t stop = smaller(count, i + p->width - column);
        const double weight = p->row_weights[row];
        Vector across = {0};
        for (; i + LANES <= stop; i += LANES, column += LANES) {
            across = MULTIPLY_ADD(AT(x + i), AT(p->column_weights + column), across);
            AT(p->by_column + column) =
                MULTIPLY_ADD(AT(x + i), SPLAT(weight), AT(p->by_column + column));
        }
        double sum = SUM_OF(across);
        for (; i < stop; i++, column++) {
            sum += x[i] * p->column_weights[column];
            p->by_column[column] += x[i] * weight;
        }
        p->by_row[row] += sum;
    }
}

/* Values that are huge or not finite count as 0. */
TARGET static void NAME(project)(const Values *values, size_t total, const Projection *p) {
    SCRATCH(x);
    for (size_t start = 0; start < total; start += BLOCK) {
        size_t count = smaller(BLOCK, total - start);
        DECODE(values, start, count, 0, x);
        for (size_t i = 0; i < count; i += LANES) AT(x + i) = KEEP(ABS(AT(x + i)) < 1e100, AT(x + i));
        NAME(project_block)(x, start, count, p);
    }
}

/* Projects 1 for each pair that fails, and 0 for each that passes. */
TARGET static void NAME(project_failures)(const Pair *pair, const Projection *p) {
    SCRATCH(expected);
    SCRATCH(actual);
    const Mask equal_nan = (Mask){0} - !!pair->equal_nan;
    const double rtol = pair->rtol, atol = pair->atol;
    for (size_t start = 0; start < pair->count; start += BLOCK) {
        size_t count = smaller(BLOCK, pair->count - start);
        DECODE(&pair->expected, start, count, 0, expected);
        DECODE(&pair->actual, start, count, 0, actual);
        for (size_t i = 0; i < count; i += LANES) {
            Vector e = AT(expected + i), a = AT(actual + i);
            Mask close = FINITE(e) & FINITE(a) & (Mask)(ABS(a - e) <= atol + rtol * ABS(e));
            Mask same = (Mask)(e == a) | ((Mask)((e != e) & (a != a)) & equal_nan);
            AT(expected + i) = ONES(~(close | same));
        }
        NAME(project_block)(expected, start, count, p);
    }
}
