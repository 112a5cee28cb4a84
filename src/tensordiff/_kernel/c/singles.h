/* Vectors of float32, which hold twice as many elements as those of float64.
 *
 * They are for pairs of which a side has 16 bits or fewer. float32 holds such values exactly, and
 * its own rounding is far below theirs. Sums run over one block, and then go into float64.
 */

#define SINGLE_LANES (2 * LANES)
typedef float NAME(Singles) __attribute__((vector_size(8 * LANES), aligned(1), may_alias));
typedef int32_t NAME(SingleMask) __attribute__((vector_size(8 * LANES)));
#define Singles NAME(Singles)
#define SingleMask NAME(SingleMask)

#define SINGLES_AT(pointer) (*(Singles *)(pointer))
#define SPLAT_SINGLE(x) ((float)(x) - (Singles){0})
#define ABS_SINGLES(x) ((Singles)((SingleMask)(x) & INT32_MAX))
#define SELECT_SINGLES(mask, x, y) \
    ((Singles)(((SingleMask)(mask) & (SingleMask)(x)) | (~(SingleMask)(mask) & (SingleMask)(y))))

#define SUM_OF_SINGLES NAME(sum_of_singles)
#define MAX_OF_SINGLES NAME(max_of_singles)
#define LOAD_SINGLES NAME(load_singles)

/* Between these, a square neither overflows nor loses digits. */
#define SMALLEST_SINGLE 1e-15
#define LARGEST_SINGLE 1e15

typedef float NAME(Quad) __attribute__((vector_size(16)));
typedef union {
    Singles whole;
    NAME(Quad) quads[SINGLE_LANES / 4];
} NAME(Quads);

TARGET INLINE double SUM_OF_SINGLES(Singles x) {
    const NAME(Quads) parts = {x};
    NAME(Quad) sum = parts.quads[0];
    for (int quad = 1; quad < SINGLE_LANES / 4; quad++) sum += parts.quads[quad];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

TARGET INLINE double MAX_OF_SINGLES(Singles x) {
    float lanes[SINGLE_LANES];
    for (int lane = 0; lane < SINGLE_LANES; lane++) lanes[lane] = x[lane];
    for (int half = LANES; half; half /= 2)
        for (int lane = 0; lane < half; lane++)
            lanes[lane] = lanes[lane + half] > lanes[lane] ? lanes[lane + half] : lanes[lane];
    return lanes[0];
}

TARGET INLINE int NAME(is_usual_size)(double size) {
    return size == 0 || (size > SMALLEST_SINGLE && size < LARGEST_SINGLE);
}

TARGET INLINE int NAME(suits_singles)(const Pair *pair) {
    const unsigned first = pair->expected.type, second = pair->actual.type;
    const size_t narrower = smaller(WIDTHS[first], WIDTHS[second]);
    return narrower <= 2 && (WIDTHS[first] <= 2 || first == FLOAT32) &&
           (WIDTHS[second] <= 2 || second == FLOAT32);
}

TARGET INLINE Singles LOAD_SINGLES(const char *data, const int type, size_t i) {
#ifdef SINGLES_OF_FLOAT16
    if (type == BFLOAT16) return SINGLES_OF_BFLOAT16(data + 2 * i);
    if (type == FLOAT16) return SINGLES_OF_FLOAT16(data + 2 * i);
#endif
    return SINGLES_AT(data + 4 * i);
}

TARGET static void NAME(decode_singles)(
    const Values *values, size_t start, size_t count, float *restrict out
) {
    const char *restrict data = values->data + start * WIDTHS[values->type];
    const float *restrict table = values->single_table;
    size_t i = 0;
#ifdef SINGLES_OF_FLOAT16
    if (values->type == FLOAT16)
        for (; i + SINGLE_LANES <= count; i += SINGLE_LANES)
            SINGLES_AT(out + i) = SINGLES_OF_FLOAT16(data + 2 * i);
    if (values->codes != OTHER_CODES && count == BLOCK) {
        uint16_t halves[BLOCK];
        const float factor = values->codes == E4M3 ? E4M3_OVER_HALF : 1;
        if (values->codes == E4M3)
            for (size_t at = 0; at < BLOCK; at++) halves[at] = half_of_e4m3(data[at]);
        else
            for (size_t at = 0; at < BLOCK; at++) halves[at] = half_of_e5m2(data[at]);
        for (; i < BLOCK; i += SINGLE_LANES)
            SINGLES_AT(out + i) = factor * (Singles)SINGLES_OF_FLOAT16((const char *)(halves + i));
    }
#endif
    if (values->type == CODED)
#pragma GCC unroll 8
        for (; i < count; i++) out[i] = table[(uint8_t)data[i]];
    switch (values->type) {
    case BFLOAT16: ONE_BY_ONE(uint16_t, from_bits((uint32_t)x << 16));
    case FLOAT16: ONE_BY_ONE(uint16_t, from_half(x));
    case FLOAT32: ONE_BY_ONE(float, x);
    case INT8: ONE_BY_ONE(int8_t, x);
    case UINT8: ONE_BY_ONE(uint8_t, x);
    case INT16: ONE_BY_ONE(int16_t, x);
    case UINT16: ONE_BY_ONE(uint16_t, x);
    }
}

/* As `block`, for LOAD_SINGLES. The scratch holds float32. */
TARGET INLINE NAME(Block) NAME(single_block)(
    const Pair *pair, size_t start, size_t count, float *e, float *a
) {
#ifdef SINGLES_OF_FLOAT16
    const unsigned first = pair->expected.type, second = pair->actual.type;
    if (first <= FLOAT32 && second <= FLOAT32 &&
        (first == second || first == FLOAT32 || second == FLOAT32))
        return (NAME(Block)){
            pair->expected.data + start * WIDTHS[first],
            pair->actual.data + start * WIDTHS[second],
            BOTH(first, second),
        };
#endif
    NAME(decode_singles)(&pair->expected, start, count, e);
    NAME(decode_singles)(&pair->actual, start, count, a);
    return (NAME(Block)){(const char *)e, (const char *)a, BOTH(FLOAT32, FLOAT32)};
}

#define FOR_ITS_SINGLES(block, function, ...)                                                 \
    switch (block.types) {                                                                    \
    case BOTH(BFLOAT16, BFLOAT16): function(block, BFLOAT16, BFLOAT16, __VA_ARGS__); break;   \
    case BOTH(FLOAT16, FLOAT16): function(block, FLOAT16, FLOAT16, __VA_ARGS__); break;       \
    case BOTH(FLOAT32, BFLOAT16): function(block, FLOAT32, BFLOAT16, __VA_ARGS__); break;     \
    case BOTH(FLOAT32, FLOAT16): function(block, FLOAT32, FLOAT16, __VA_ARGS__); break;       \
    case BOTH(BFLOAT16, FLOAT32): function(block, BFLOAT16, FLOAT32, __VA_ARGS__); break;     \
    case BOTH(FLOAT16, FLOAT32): function(block, FLOAT16, FLOAT32, __VA_ARGS__); break;       \
    default: function(block, FLOAT32, FLOAT32, __VA_ARGS__);                                  \
    }
