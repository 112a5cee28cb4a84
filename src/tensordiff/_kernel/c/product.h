/* A matrix of stored values times a few columns of weights, for a fingerprint's sketches. */

/* So many columns of so many rows are decoded at once. Their weights stay in the first-level cache. */
#define STRIP_COLUMNS 128
#define STRIP_ROWS 8
#define STRIP_STRIDE (STRIP_COLUMNS + 16)

/* Four outputs of a row. */
typedef double NAME(Four) __attribute__((vector_size(32), aligned(8), may_alias));

/* Adds to `fours` groups of outputs of `rows` rows. With constant counts, the sums stay in registers. */
TARGET INLINE void NAME(multiply_tile)(
    const double *strip, const int rows, const double *weights, const int fours, size_t columns,
    size_t outputs, double *out
) {
    enum { PARTS = LANES < 4 ? 4 / LANES : 1 };
#if LANES <= 4
    typedef Vector Part;
#else
    typedef NAME(Four) Part;
#endif
    Part sums[STRIP_ROWS][3 * PARTS] = {{{0}}};
    for (size_t column = 0; column < columns; column++, weights += outputs)
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
            const Part value = strip[row * STRIP_STRIDE + column] - (Part){0};
#pragma GCC unroll 6
            for (int part = 0; part < fours * PARTS; part++)
#if LANES <= 4
                sums[row][part] = MULTIPLY_ADD(value, ((const Part *)weights)[part], sums[row][part]);
#else
                sums[row][part] = _mm256_fmadd_pd(value, ((const Part *)weights)[part], sums[row][part]);
#endif
        }
    for (int row = 0; row < rows; row++)
        for (int part = 0; part < fours * PARTS; part++)
            ((Part *)(out + row * outputs))[part] += sums[row][part];
}

TARGET static void NAME(multiply_strip)(
    const double *strip, const double *weights, size_t columns, size_t outputs, double *out
) {
    for (size_t at = 0; at < outputs; at += 12) {
        if (outputs - at == 4) {
            NAME(multiply_tile)(strip, STRIP_ROWS, weights + at, 1, columns, outputs, out + at);
            continue;
        }
        for (size_t row = 0; row < STRIP_ROWS; row += 4) {
            const double *rows = strip + row * STRIP_STRIDE;
            double *sums = out + row * outputs + at;
            if (outputs - at == 8)
                NAME(multiply_tile)(rows, 4, weights + at, 2, columns, outputs, sums);
            else
                NAME(multiply_tile)(rows, 4, weights + at, 3, columns, outputs, sums);
        }
    }
}

/* The processor does not foresee the jump from row to row. */
TARGET INLINE void NAME(prefetch)(const Values *values, size_t start, size_t count) {
    const size_t width = WIDTHS[values->type];
    for (size_t byte = 0; byte < count * width; byte += 64)
        __builtin_prefetch(values->data + start * width + byte, 0, 2);
}

/* `by_row` has room for a multiple of STRIP_ROWS rows. All values are finite. */
TARGET static void NAME(multiply)(const Values *values, size_t count, const Product *p) {
    double strip[STRIP_ROWS * STRIP_STRIDE] __attribute__((aligned(64)));
    const size_t height = count / p->width;
    for (size_t left = 0; left < p->width; left += STRIP_COLUMNS) {
        const size_t columns = smaller(STRIP_COLUMNS, p->width - left);
        for (size_t top = 0; top < height; top += STRIP_ROWS) {
            for (size_t row = 0; row < STRIP_ROWS; row++) {
                double *line = strip + row * STRIP_STRIDE;
                if (top + row + STRIP_ROWS < height)
                    NAME(prefetch)(values, (top + row + STRIP_ROWS) * p->width + left, columns);
                if (top + row < height)
                    DECODE(values, (top + row) * p->width + left, columns, 0, line);
                else
                    memset(line, 0, columns * sizeof *line);
            }
            for (size_t column = 0; p->by_column && column < columns; column++) {
                double sum = 0;
                for (size_t row = 0; row < STRIP_ROWS; row++) sum += strip[row * STRIP_STRIDE + column];
                p->by_column[left + column] += sum;
            }
            NAME(multiply_strip)(strip, p->weights + left * p->outputs, columns, p->outputs,
                                 p->by_row + top * p->outputs);
        }
    }
}
