/* Softmax, KL divergence and top tokens of each row. Of tied tokens the lower id ranks first.
 *
 * A row with NaN, +inf or nothing but -inf gets a KL of NaN, and the caller redoes it in NumPy.
 */

/* Rows up to this wide go through side by side, one in each lane. */
#define NARROW (BLOCK / 8)

/* e^x for x <= 0. It is 0 where the result would be subnormal, and NaN for NaN. */
TARGET INLINE Vector NAME(exp)(Vector x) {
    const Vector rounder = SPLAT(0x1.8p52); /* adding it leaves an integer in the low bits */
    Vector whole = MULTIPLY_ADD(x, SPLAT(0x1.71547652b82fep0), rounder), n = whole - rounder;
    Vector r = MULTIPLY_ADD(n, SPLAT(-0x1.62e42fee00000p-1), x); /* x - n·ln 2, in two steps */
    r = MULTIPLY_ADD(n, SPLAT(-0x1.a39ef35793c76p-33), r);
    static const double TAYLOR[] = {
        1. / 39916800, 1. / 3628800, 1. / 362880, 1. / 40320, 1. / 5040, 1. / 720,
        1. / 120, 1. / 24, 1. / 6, 1. / 2, 1, 1,
    };
    Vector series = SPLAT(1. / 479001600);
#pragma GCC unroll 12
    for (int term = 0; term < 12; term++) series = MULTIPLY_ADD(series, r, SPLAT(TAYLOR[term]));
    Vector power = (Vector)((((Mask)whole + 1023) & 2047) << 52);
    return KEEP(~(Mask)(x < -708.0), series * power);
}

typedef struct {
    Vector expected, actual, gap; /* the two partition sums, and the sum of p·(e - a) */
} NAME(Softmax);

/* `e` and `a` have had their rows' largest values taken off. */
TARGET INLINE void NAME(add_to_softmax)(Vector e, Vector a, NAME(Softmax) *s) {
    Vector p = NAME(exp)(e);
    s->expected += p;
    s->actual += NAME(exp)(a);
    s->gap = MULTIPLY_ADD(p, KEEP(p > 0.0, e - a), s->gap);
}

TARGET INLINE double NAME(kl)(double expected, double actual, double gap) {
    double kl = gap / expected + log(actual / expected);
    return kl < 0 ? 0 : kl;
}

typedef struct {
    double values[MOST_TOP_K];
    size_t ids[MOST_TOP_K];
} NAME(Top);

TARGET static void NAME(find_top)(const Values *values, size_t row, const Logits *l, NAME(Top) *top) {
    SCRATCH(x);
    size_t held = 0;
    for (size_t start = 0; start < l->width; start += BLOCK) {
        size_t count = smaller(BLOCK, l->width - start);
        DECODE(values, row + start, count, -INFINITY, x);
        for (size_t i = 0; i < count; i += LANES) {
            if (held == l->k && !ANY_GREATER(AT(x + i), SPLAT(top->values[held - 1]))) continue;
            for (size_t j = i; j < smaller(i + LANES, count); j++) {
                if (held == l->k && !(x[j] > top->values[held - 1])) continue;
                size_t place = held < l->k ? held++ : held - 1;
                for (; place && x[j] > top->values[place - 1]; place--)
                    top->values[place] = top->values[place - 1], top->ids[place] = top->ids[place - 1];
                top->values[place] = x[j], top->ids[place] = start + j;
            }
        }
    }
}

TARGET static void NAME(wide_row)(const Pair *pair, size_t number, const Logits *l) {
    SCRATCH(e);
    SCRATCH(a);
    NAME(Top) e_top, a_top;
    const size_t row = number * l->width, last = l->k - 1;
    NAME(find_top)(&pair->expected, row, l, &e_top);
    NAME(find_top)(&pair->actual, row, l, &a_top);
    size_t shared = 0;
    for (size_t i = 0; i <= last; i++) {
        DECODE(&pair->actual, row + e_top.ids[i], 1, 0, a);
        shared += a[0] > a_top.values[last] ||
                  (a[0] == a_top.values[last] && e_top.ids[i] <= a_top.ids[last]);
    }
    NAME(Softmax) s = {{0}};
    const double e_most = e_top.values[0], a_most = a_top.values[0];
    for (size_t start = 0; start < l->width; start += BLOCK) {
        size_t count = smaller(BLOCK, l->width - start);
        DECODE(&pair->expected, row + start, count, -INFINITY, e);
        DECODE(&pair->actual, row + start, count, -INFINITY, a);
        for (size_t i = 0; i < count; i += LANES)
            NAME(add_to_softmax)(AT(e + i) - e_most, AT(a + i) - a_most, &s);
    }
    l->kl[number] = NAME(kl)(SUM_OF(s.expected), SUM_OF(s.actual), SUM_OF(s.gap));
    l->same_top1[number] = e_top.ids[0] == a_top.ids[0];
    l->shared_top_k[number] = shared;
}

/* LANES rows of one side, with a column in each vector. */
typedef struct {
    Vector columns[NARROW], most;
    Mask is_top1[NARROW], in_top_k[NARROW];
} NAME(Narrow);

TARGET INLINE void NAME(rank_narrow)(const double *x, const Logits *l, NAME(Narrow) *n) {
    const size_t width = l->width, k = l->k;
    Vector best[NARROW];
    for (size_t j = 0; j < width; j++) {
        Vector value;
        for (int lane = 0; lane < LANES; lane++) value[lane] = x[lane * width + j];
        n->columns[j] = value;
        for (size_t i = 0; i < smaller(j, k); i++) {
            Vector larger = MAX(best[i], value);
            value = MIN(best[i], value), best[i] = larger;
        }
        if (j < k) best[j] = value;
    }
    Vector kth = best[k - 1], room_for_ties = {0};
    for (size_t i = 0; i < k; i++) room_for_ties += ONES(best[i] == kth);
    Mask seen_top1 = {0};
    n->most = best[0];
    for (size_t j = 0; j < width; j++) {
        Vector value = n->columns[j];
        Mask tie = (Mask)((value == kth) & (room_for_ties > 0.0));
        room_for_ties -= ONES(tie);
        n->in_top_k[j] = (Mask)(value > kth) | tie;
        n->is_top1[j] = (Mask)(value == n->most) & ~seen_top1;
        seen_top1 |= n->is_top1[j];
    }
}

TARGET static void NAME(narrow_rows)(const Pair *pair, size_t first, size_t rows, const Logits *l) {
    SCRATCH(x);
    NAME(Narrow) sides[2], *e = sides, *a = sides + 1;
    for (int side = 0; side < 2; side++) {
        DECODE(side ? &pair->actual : &pair->expected, first * l->width, rows * l->width, 0, x);
        for (size_t i = rows * l->width; i < LANES * l->width; i++) x[i] = 0;
        NAME(rank_narrow)(x, l, sides + side);
    }
    NAME(Softmax) s = {{0}};
    Vector same = {0}, shared = {0};
    for (size_t j = 0; j < l->width; j++) {
        NAME(add_to_softmax)(e->columns[j] - e->most, a->columns[j] - a->most, &s);
        same += ONES(e->is_top1[j] & a->is_top1[j]);
        shared += ONES(e->in_top_k[j] & a->in_top_k[j]);
    }
    for (size_t lane = 0; lane < rows; lane++) {
        l->kl[first + lane] = NAME(kl)(s.expected[lane], s.actual[lane], s.gap[lane]);
        l->same_top1[first + lane] = same[lane];
        l->shared_top_k[first + lane] = shared[lane];
    }
}

TARGET static void NAME(logits)(const Pair *pair, const Logits *l) {
    size_t rows = pair->count / l->width;
    if (l->width > NARROW)
        for (size_t row = 0; row < rows; row++) NAME(wide_row)(pair, row, l);
    else
        for (size_t row = 0; row < rows; row += LANES)
            NAME(narrow_rows)(pair, row, smaller(LANES, rows - row), l);
}
