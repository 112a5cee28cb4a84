/* What the loops take and give. They compute in float64, but for those of singles.h. */
#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

/* Elements are decoded this many at a time, into scratch that stays in the first-level cache. */
#define BLOCK 1024
/* Room for a block, and for the vector that may reach past its end. */
#define SCRATCH(name) double name[BLOCK + 16] __attribute__((aligned(64)))

#define SINGLE_SCRATCH(name) float name[BLOCK] __attribute__((aligned(64)))

/* native.py has the same list. A CODED element is one byte, looked up in a table. */
enum {
    BFLOAT16, FLOAT16, FLOAT32, FLOAT64, CODED,
    INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64, TYPES
};
static const size_t WIDTHS[TYPES] = {2, 2, 4, 8, 1, 1, 1, 2, 2, 4, 4, 8, 8};

typedef struct {
    const char *data;
    const double *table;
    const float *single_table;
    enum { OTHER_CODES, E4M3, E5M2 } codes; /* these two are float16 in fewer bits, and need no table */
    unsigned type;
} Values;

typedef struct {
    Values expected, actual;
    size_t count;
    double rtol, atol;
    int equal_nan;
} Pair;

typedef struct {
    double position, expected, actual;
} Witness;

/* Structs of doubles only, which Python receives as tuples. */
typedef struct {
    double finite, mismatched, max_abs, min_abs, sum_abs;
    double squares_abs, shift; /* summed around `shift`, or a constant error would have a std */
    double max_rel, sum_rel, excess, sum_expected, sum_actual;
    double squares_expected, squares_actual, dot, peak;
    double expected_nan, actual_nan, expected_inf, actual_inf, nonfinite_mismatched;
    Witness worst, first_mismatch;
} Tally;

typedef struct {
    double finite, nan, zeros, min, max, shift, sum, squares;
} Spread;

/* Values below these fill an attention mask; see rows.py. */
typedef struct {
    double expected, actual, any;
} FillLevels;

/* How many fills are spelled differently; and e² and (a - e)² of those that nearly agree. */
typedef struct {
    double energy, error;
} Fills;

/* A matrix's weighted sums: across each row, and down each column. */
typedef struct {
    size_t width;
    const double *row_weights, *column_weights;
    double *by_row, *by_column;
} Projection;

typedef struct {
    size_t width, k;
    double *kl, *same_top1, *shared_top_k; /* one for each row */
    const double *powers[2];               /* e^x for each code of a 16-bit side, or NULL */
} Logits;

/* A matrix of values times one of weights, whose rows have a multiple of 4 elements. */
typedef struct {
    size_t width, outputs;
    const double *weights;
    double *by_row, *by_column; /* the product; and the plain sum of each column of the values */
} Product;

#define MOST_TOP_K 1000

typedef struct {
    const char *name;
    void (*tally)(const Pair *, Tally *);
    Fills (*row_sums)(const Pair *, size_t length, size_t phase, const FillLevels *, double *);
    void (*group_sums)(const Pair *, size_t length, double *);
    void (*logits)(const Pair *, const Logits *);
    void (*project)(const Values *, size_t count, const Projection *);
    void (*project_failures)(const Pair *, const Projection *);
    void (*multiply)(const Values *, size_t count, const Product *);
    void (*spread)(const Values *, size_t count, Spread *);
    void (*bin)(const Values *, size_t count, double low, double high, size_t bins, int64_t *);
} Loops;

INLINE size_t smaller(size_t x, size_t y) { return x < y ? x : y; }

INLINE double larger(double x, double y) { return x > y ? x : y; }
INLINE double lesser(double x, double y) { return x < y ? x : y; }

INLINE double from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE double from_half(uint16_t half) {
    uint32_t size = half & 0x7fff;
    double value = size < 0x400    ? size * 0x1p-24
                   : size < 0x7c00 ? from_bits((size << 13) + (112u << 23))
                   : size > 0x7c00 ? NAN
                                   : INFINITY;
    return half & 0x8000 ? -value : value;
}

INLINE uint16_t half_of_e5m2(uint8_t code) { return code << 8; }

/* Its value is E4M3_OVER_HALF times that of this float16, whose exponent has another bias. */
#define E4M3_OVER_HALF 256
INLINE uint16_t half_of_e4m3(uint8_t code) {
    const uint16_t half = (uint16_t)((int8_t)code * 128) & 0xbfff;
    return (code & 0x7f) == 0x7f ? 0x7e00 : half;
}

INLINE int is_table_of(const double *table, uint16_t (*half_of)(uint8_t), double factor) {
    for (int code = 0; code < 256; code++) {
        const double value = factor * from_half(half_of(code));
        if (value != table[code] && !(isnan(value) && isnan(table[code]))) return 0;
    }
    return 1;
}

INLINE int fails(const Pair *pair, double e, double a) {
    if (isfinite(e) && isfinite(a)) return fabs(a - e) > pair->atol + pair->rtol * fabs(e);
    return !(e == a || (pair->equal_nan && isnan(e) && isnan(a)));
}
