/* Softmax, KL divergence and top tokens of each row. Of tied tokens the lower id ranks first.
 *
 * A row with NaN, +inf or nothing but -inf gets a KL of NaN, and the caller redoes it in NumPy.
 */

/* Rows up to this wide go through side by side, one in each lane. */
#define NARROW (BLOCK / 8)

/* e^x for x <= 0. It is 0 where the result would be subnormal, and NaN for NaN. */
TARGET INLINE Vector NAME(exp)(Vector x) {
    /* Adding it leaves an integer in the low bits, with the bias of an exponent. */
    const Vector rounder = SPLAT(0x1.8p52 + 1023);
    Vector whole = MULTIPLY_ADD(x, SPLAT(0x1.71547652b82fep0), rounder), n = whole - rounder;
    Vector r = MULTIPLY_ADD(n, SPLAT(-0x1.62e42fee00000p-1), x); /* x - n·ln 2, in two steps */
    r = MULTIPLY_ADD(n, SPLAT(-0x1.a39ef35793c76p-33), r);
    /* The Taylor series to r^11, grouped so that few of its steps wait for another. */
    Vector r2 = r * r, r4 = r2 * r2;
#define TWO_TERMS(first, second) MULTIPLY_ADD(r, SPLAT(1.0 / (second)), SPLAT(1.0 / (first)))
    Vector low = MULTIPLY_ADD(r2, TWO_TERMS(2, 6), r + 1.0);
    Vector middle = MULTIPLY_ADD(r2, TWO_TERMS(720, 5040), TWO_TERMS(24, 120));
    Vector high = MULTIPLY_ADD(r2, TWO_TERMS(3628800, 39916800), TWO_TERMS(40320, 362880));
    Vector series = MULTIPLY_ADD(r4, MULTIPLY_ADD(r4, high, middle), low);
    Vector power = (Vector)((Bits)whole << 52);
    return KEEP(~(Mask)(x < -708.0), series * power);
}

/* ln x for a normal x > 0, and NaN for NaN. */
TARGET INLINE Vector NAME(log)(Vector x) {
    /* x = m·2^n with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)). */
    Bits exponent = (Bits)(x * M_SQRT2) >> 52;
    Vector n = (Vector)(exponent | (Bits)SPLAT(0x1p52)) - (0x1p52 + 1023);
    Vector m = x * (Vector)((2046 - exponent) << 52);
    Vector s = (m - 1.0) / (m + 1.0), series = {0};
#pragma GCC unroll 10
    for (int odd = 19; odd > 0; odd -= 2) series = MULTIPLY_ADD(series, s * s, SPLAT(2.0 / odd));
    return MULTIPLY_ADD(n, SPLAT(M_LN2), s * series);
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

TARGET INLINE Vector NAME(kl)(NAME(Softmax) s) {
    Vector kl = s.gap / s.expected + NAME(log)(s.actual / s.expected);
    return KEEP(~(Mask)(kl < 0.0), kl);
}

TARGET INLINE void NAME(add_block_to_softmax)(
    NAME(Block) block, const int e_type, const int a_type, size_t count, double e_most, double a_most,
    NAME(Softmax) *sums
) {
    NAME(Softmax) s = *sums;
    for (size_t i = 0; i < count; i += LANES)
        NAME(add_to_softmax)(LOAD(block.expected, e_type, i) - e_most, LOAD(block.actual, a_type, i) - a_most, &s);
    *sums = s;
}

typedef struct {
    double values[MOST_TOP_K];
    size_t ids[MOST_TOP_K];
} NAME(Top);

/* Takes a value that beats the last one held. */
TARGET INLINE void NAME(offer)(double value, size_t id, size_t k, size_t *held, NAME(Top) *top) {
    if (*held == k && !(value > top->values[k - 1])) return;
    size_t place = *held < k ? (*held)++ : k - 1;
    for (; place && value > top->values[place - 1]; place--)
        top->values[place] = top->values[place - 1], top->ids[place] = top->ids[place - 1];
    top->values[place] = value, top->ids[place] = id;
}

/* Passes over whole vectors of a 16-bit type, and returns how many values it has seen. */
TARGET INLINE size_t NAME(find_top_of_halves)(
    const char *row, const int type, const Logits *l, size_t *held, NAME(Top) *top
) {
    Singles to_beat = SPLAT_SINGLE(NAN);
    size_t i = 0;
    for (; i + SINGLE_LANES <= l->width; i += SINGLE_LANES) {
        Singles x = LOAD_SINGLES(row, type, i, 0);
        if (__builtin_expect(!ANY_SINGLE(~(SingleMask)(x <= to_beat)), 1)) continue;
        for (int lane = 0; lane < SINGLE_LANES; lane++) NAME(offer)(x[lane], i + lane, l->k, held, top);
        if (*held == l->k) to_beat = SPLAT_SINGLE(top->values[*held - 1]);
    }
    return i;
}

TARGET static void NAME(find_top)(const Values *values, size_t row, const Logits *l, NAME(Top) *top) {
    SCRATCH(x);
    size_t held = 0, start = 0;
#ifdef SINGLES_OF_FLOAT16
    const char *halves = values->data + 2 * row;
    if (values->type == BFLOAT16) start = NAME(find_top_of_halves)(halves, BFLOAT16, l, &held, top);
    if (values->type == FLOAT16) start = NAME(find_top_of_halves)(halves, FLOAT16, l, &held, top);
#endif
    Vector to_beat = SPLAT(NAN); /* nothing is passed over until there are k */
    for (; start < l->width; start += BLOCK) {
        size_t count = smaller(BLOCK, l->width - start);
        DECODE(values, row + start, count, -INFINITY, x);
        for (size_t i = 0; i < count; i += LANES) {
            if (__builtin_expect(ALL_AT_MOST(AT(x + i), to_beat), 1)) continue;
            for (size_t j = i; j < smaller(i + LANES, count); j++)
                NAME(offer)(x[j], start + j, l->k, &held, top);
            if (held == l->k) to_beat = SPLAT(top->values[held - 1]);
        }
    }
}

/* The sums with e^x from a table, and with no largest value taken off. */
TARGET INLINE void NAME(add_block_by_tables)(
    NAME(Block) block, const int e_type, const int a_type, size_t count, const double *e_powers,
    const double *a_powers, NAME(Softmax) *sums
) {
    NAME(Softmax) s = *sums;
    for (size_t i = 0; i < count; i += LANES) {
        Vector p = AT(e_powers + i);
        Vector gap = LOAD(block.expected, e_type, i) - LOAD(block.actual, a_type, i);
        s.expected += p, s.actual += AT(a_powers + i);
        s.gap = MULTIPLY_ADD(p, KEEP(p > 0.0, gap), s.gap);
    }
    *sums = s;
}

TARGET INLINE void NAME(look_up)(const char *codes, const double *table, size_t count, double *out) {
    size_t i = 0;
#pragma GCC unroll 8
    for (; i < count; i++) {
        uint16_t code;
        memcpy(&code, codes + 2 * i, sizeof code);
        out[i] = table[code];
    }
    for (; i % LANES; i++) out[i] = 0;
}

TARGET static void NAME(wide_row)(const Pair *pair, size_t number, const Logits *l) {
    SCRATCH(e);
    SCRATCH(a);
    SCRATCH(e_powers);
    SCRATCH(a_powers);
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
    const int has_tables = l->powers[0] && l->powers[1] && fabs(e_most) < 100 && fabs(a_most) < 100;
    for (size_t start = 0; start < l->width; start += BLOCK) {
        size_t count = smaller(BLOCK, l->width - start);
        NAME(Block) block = NAME(block)(pair, row + start, count, -INFINITY, e, a);
        if (has_tables) {
            NAME(look_up)(pair->expected.data + 2 * (row + start), l->powers[0], count, e_powers);
            NAME(look_up)(pair->actual.data + 2 * (row + start), l->powers[1], count, a_powers);
            FOR_ITS_TYPES(block, NAME(add_block_by_tables), count, e_powers, a_powers, &s)
        } else {
            FOR_ITS_TYPES(block, NAME(add_block_to_softmax), count, e_most, a_most, &s)
        }
    }
    s = (NAME(Softmax)){SPLAT(SUM_OF(s.expected)), SPLAT(SUM_OF(s.actual)), SPLAT(SUM_OF(s.gap))};
    l->kl[number] = NAME(kl)(s)[0];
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
    Vector kl = NAME(kl)(s);
    for (size_t lane = 0; lane < rows; lane++) {
        l->kl[first + lane] = kl[lane];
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
