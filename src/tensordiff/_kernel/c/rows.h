/* Sums along the rows of a matrix, and down its columns. */

/* Zeroes what fills a mask or is not finite, and adds the fills to their own sums.
 * Marks what the other side does not match, and returns how much that is. */
TARGET static double NAME(scrub)(
    const Pair *pair, const FillLevels *levels, size_t count,
    double *expected, double *actual, double *unmatched, Fills *fills
) {
    const Mask equal_nan = (Mask){0} - !!pair->equal_nan;
    const Vector ordinary = SPLAT(-levels->any);
    Vector energy = {0}, error = {0}, all_unmatched = {0};
    for (size_t i = 0; i < count; i += LANES) {
        Vector e = AT(expected + i), a = AT(actual + i);
        AT(unmatched + i) = SPLAT(0.0);
        if (ALL_AT_MOST(ABS(e) + ABS(a), ordinary)) continue;
        Mask fill = (Mask)((e < levels->expected) | (a < levels->actual));
        Mask low = (Mask)((e < levels->any) & (a < levels->any));
        fill &= low;
        fill &= ~(Mask)((ABS(a) == INFINITY) & (e > levels->expected));
        Mask finite = FINITE(e) & FINITE(a);
        Mask same = fill | (Mask)(e == a) | ((Mask)((e != e) & (a != a)) & equal_nan);
        all_unmatched += AT(unmatched + i) = ONES(~finite & ~same);
        Mask apart = low & finite & ~fill & (Mask)(ABS(a - e) * 64.0 <= ABS(e));
        energy += KEEP(apart, e * e), error += KEEP(apart, (a - e) * (a - e));
        fill |= apart;
        AT(expected + i) = KEEP(finite & ~fill, e);
        AT(actual + i) = KEEP(finite & ~fill, a);
    }
    fills->energy += SUM_OF(energy), fills->error += SUM_OF(error);
    return SUM_OF(all_unmatched);
}

/* Adds the whole vectors from `start` to `stop` to a row's figures. */
TARGET INLINE void NAME(add_to_row)(
    NAME(Block) block, const int e_type, const int a_type, size_t start, size_t stop, double *row
) {
    Vector energy = {0}, error = {0}, product = {0}, total = {0}, peak = {0};
    for (size_t i = start; i + LANES <= stop; i += LANES) {
        Vector e = LOAD(block.expected, e_type, i), a = LOAD(block.actual, a_type, i);
        energy = MULTIPLY_ADD(e, e, energy);
        error = MULTIPLY_ADD(a - e, a - e, error);
        product = MULTIPLY_ADD(e, a, product);
        total += e, peak = MAX(ABS(e), peak);
    }
    row[0] += SUM_OF(energy), row[1] += SUM_OF(error), row[2] += SUM_OF(product);
    row[4] += SUM_OF(total);
    const double largest = MAX_OF(peak);
    if (largest > row[5]) row[5] = largest;
}

/* The same in float32. `is_added` stays 0 if the values are of extreme size. */
TARGET INLINE void NAME(add_singles_to_row)(
    NAME(Block) block, const int e_type, const int a_type, size_t start, size_t stop, double *row,
    int *is_added
) {
    Singles energy[2] = {{0}}, error[2] = {{0}}, product[2] = {{0}}, total[2] = {{0}}, peak = {0};
    for (size_t step = start; step < stop; step += STEP) FOR_BOTH_HALVES {
        Singles e = LOAD_SINGLES(block.expected, e_type, step, half);
        Singles a = LOAD_SINGLES(block.actual, a_type, step, half);
        energy[half] = MULTIPLY_ADD_SINGLES(e, e, energy[half]);
        error[half] = MULTIPLY_ADD_SINGLES(a - e, a - e, error[half]);
        product[half] = MULTIPLY_ADD_SINGLES(e, a, product[half]);
        total[half] += e, peak = MAX_SINGLES(ABS_SINGLES(e), peak);
    }
    const double largest = MAX_OF_SINGLES(peak), errors = SUM_OF_SINGLES(error[0] + error[1]);
    *is_added = largest > 1e3 * SMALLEST_SINGLE && largest < LARGEST_SINGLE && isfinite(errors);
    if (!*is_added) return;
    row[0] += SUM_OF_SINGLES(energy[0] + energy[1]), row[1] += errors;
    row[2] += SUM_OF_SINGLES(product[0] + product[1]);
    row[4] += SUM_OF_SINGLES(total[0] + total[1]), row[5] = larger(row[5], largest);
}

/* `row_sums` for finite values in rows of whole steps. */
TARGET static void NAME(row_sums_of_singles)(const Pair *pair, size_t length, size_t phase, double *row) {
    SINGLE_SCRATCH(e);
    SINGLE_SCRATCH(a);
    SCRATCH(wide_e);
    SCRATCH(wide_a);
    for (size_t start = 0; start < pair->count; start += BLOCK) {
        size_t count = smaller(BLOCK, pair->count - start);
        NAME(Block) block = NAME(single_block)(pair, start, count, e, a);
        for (size_t first = 0, stop; first < count; first = stop) {
            int is_added;
            stop = smaller(count, first + length - phase);
            FOR_ITS_SINGLES(block, NAME(add_singles_to_row), first, stop, row, &is_added)
            if (!is_added) {
                NAME(Block) wide = NAME(block)(pair, start + first, stop - first, 0, wide_e, wide_a);
                FOR_ITS_TYPES(wide, NAME(add_to_row), 0, stop - first, row)
            }
            phase += stop - first;
            if (phase == length) phase = 0, row += 6;
        }
    }
}

/* Six figures for each row: the sums of e², (a - e)², e·a, unmatched NaN or infinity and e, and the
 * largest |e|. The first row has `phase` earlier elements. Without `levels`, all values are finite
 * and none is a fill. */
TARGET static Fills NAME(row_sums)(
    const Pair *pair, size_t length, size_t phase, const FillLevels *levels, double *row
) {
    SCRATCH(e);
    SCRATCH(a);
    SCRATCH(unmatched);
    Fills fills = {0};
    const int has_long_rows = length >= 64 && (length | phase | pair->count) % STEP == 0;
    if (!levels && has_long_rows && NAME(suits_singles)(pair)) {
        NAME(row_sums_of_singles)(pair, length, phase, row);
        return fills;
    }
    const int whole_vectors = !levels && (length | phase | pair->count) % LANES == 0;
    for (size_t start = 0; start < pair->count; start += BLOCK) {
        size_t count = smaller(BLOCK, pair->count - start);
        NAME(Block) block = {(const char *)e, (const char *)a, BOTH(FLOAT64, FLOAT64)};
        if (whole_vectors) {
            block = NAME(block)(pair, start, count, 0, e, a);
        } else {
            DECODE(&pair->expected, start, count, 0, e);
            DECODE(&pair->actual, start, count, 0, a);
        }
        double any_unmatched = levels ? NAME(scrub)(pair, levels, count, e, a, unmatched, &fills) : 0;
        for (size_t first = 0, stop; first < count; first = stop) {
            stop = smaller(count, first + length - phase);
            FOR_ITS_TYPES(block, NAME(add_to_row), first, stop, row)
            for (size_t i = stop - (stop - first) % LANES; i < stop; i++) {
                row[0] += e[i] * e[i], row[1] += (a[i] - e[i]) * (a[i] - e[i]), row[2] += e[i] * a[i];
                row[4] += e[i];
                if (fabs(e[i]) > row[5]) row[5] = fabs(e[i]);
            }
            for (size_t i = first; any_unmatched && i < stop; i++) row[3] += unmatched[i];
            phase += stop - first;
            if (phase == length) phase = 0, row += 6;
        }
    }
    return fills;
}

TARGET static void NAME(project_block)(
    const double *x, size_t start, size_t count, const Projection *p
) {
    const size_t width = p->width;
    const double *column_weights = p->column_weights;
    double *by_column = p->by_column;
    size_t row = start / width, column = start % width;
    for (size_t i = 0; i < count; row++, column = 0) {
        size_t stop = smaller(count, i + width - column);
        const double weight = p->row_weights[row];
        Vector across[2] = {{0}}; /* two sums, so that neither waits for the other */
        for (; i + 2 * LANES <= stop;)
            for (int half = 0; half < 2; half++, i += LANES, column += LANES) {
                Vector value = AT(x + i);
                across[half] = MULTIPLY_ADD(value, AT(column_weights + column), across[half]);
                AT(by_column + column) = MULTIPLY_ADD(value, SPLAT(weight), AT(by_column + column));
            }
        double sum = SUM_OF(across[0] + across[1]);
        for (; i < stop; i++, column++) {
            sum += x[i] * column_weights[column];
            by_column[column] += x[i] * weight;
        }
        p->by_row[row] += sum;
    }
}

#define USUAL_OR_ZERO(x) KEEP(ABS(x) < 1e100, x)
#define BAND 4 /* rows that share each load of the columns' weights and sums */

/* Whole rows, read where they lie. Each row's sum is the same in a band of any height. */
TARGET INLINE void NAME(project_band)(
    const char *data, const int type, size_t row, const int height, const Projection *p
) {
    const size_t width = p->width;
    const double *column_weights = p->column_weights;
    double *by_column = p->by_column;
    Vector across[BAND] = {{0}}, weights[BAND];
    for (int r = 0; r < height; r++) weights[r] = SPLAT(p->row_weights[row + r]);
    for (size_t column = 0; column < width; column += LANES) {
        Vector down = AT(by_column + column);
#pragma GCC unroll 4
        for (int r = 0; r < height; r++) {
            Vector value = LOAD(data, type, (row + r) * width + column);
            value = USUAL_OR_ZERO(value);
            across[r] = MULTIPLY_ADD(value, AT(column_weights + column), across[r]);
            down = MULTIPLY_ADD(value, weights[r], down);
        }
        AT(by_column + column) = down;
    }
    for (int r = 0; r < height; r++) p->by_row[row + r] += SUM_OF(across[r]);
}

TARGET INLINE void NAME(project_rows)(const char *data, const int type, size_t rows, const Projection *p) {
    size_t row = 0;
    for (; row + BAND <= rows; row += BAND) NAME(project_band)(data, type, row, BAND, p);
    for (; row < rows; row++) NAME(project_band)(data, type, row, 1, p);
}

/* Values that are huge or not finite count as 0. */
TARGET static void NAME(project)(const Values *values, size_t total, const Projection *p) {
#ifdef LOAD_FLOAT32
    if (p->width % LANES == 0) switch (values->type) {
        case BFLOAT16: NAME(project_rows)(values->data, BFLOAT16, total / p->width, p); return;
        case FLOAT16: NAME(project_rows)(values->data, FLOAT16, total / p->width, p); return;
        case FLOAT32: NAME(project_rows)(values->data, FLOAT32, total / p->width, p); return;
    }
#endif
    SCRATCH(x);
    for (size_t start = 0; start < total; start += BLOCK) {
        size_t count = smaller(BLOCK, total - start);
        DECODE(values, start, count, 0, x);
        for (size_t i = 0; i < count; i += LANES) AT(x + i) = USUAL_OR_ZERO(AT(x + i));
        NAME(project_block)(x, start, count, p);
    }
}

TARGET INLINE void NAME(mark_failures)(
    NAME(Block) block, const int e_type, const int a_type, size_t count, const Pair *pair, double *out
) {
    const Mask equal_nan = (Mask){0} - !!pair->equal_nan;
    const Vector rtol = SPLAT(pair->rtol), atol = SPLAT(pair->atol);
    for (size_t i = 0; i < count; i += LANES) {
        Vector e = LOAD(block.expected, e_type, i), a = LOAD(block.actual, a_type, i);
        Vector error = ABS(a - e);
        Mask failing = (Mask)(error > atol + rtol * ABS(e));
        if (__builtin_expect(!ALL_AT_MOST(error, SPLAT(DBL_MAX)), 0)) {
            Mask same = (Mask)(e == a) | ((Mask)((e != e) & (a != a)) & equal_nan);
            failing |= ~(FINITE(error) | same);
        }
        AT(out + i) = ONES(failing);
    }
}

/* Projects 1 for each pair that fails, and 0 for each that passes. */
TARGET static void NAME(project_failures)(const Pair *pair, const Projection *p) {
    SCRATCH(e);
    SCRATCH(a);
    for (size_t start = 0; start < pair->count; start += BLOCK) {
        size_t count = smaller(BLOCK, pair->count - start);
        NAME(Block) block = NAME(block)(pair, start, count, 0, e, a);
        FOR_ITS_TYPES(block, NAME(mark_failures), count, pair, e)
        NAME(project_block)(e, start, count, p);
    }
}
