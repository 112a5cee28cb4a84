/* Vectors of float32, which hold twice as many elements as those of float64.
 *
 * They are for pairs of which a side has 16 bits or fewer. float32 holds such values exactly, and
 * its own rounding is far below theirs. Sums run over one block, and then go into float64.
 */

#define SINGLE_LANES (2 * LANES)
typedef float NAME(Singles) __attribute__((vector_size(8 * LANES), aligned(1), may_alias));
typedef int32_t NAME(SingleMask) __attribute__((vector_size(8 * LANES)));
typedef uint32_t NAME(Words) __attribute__((vector_size(8 * LANES)));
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

typedef int32_t NAME(QuadMask) __attribute__((vector_size(16)));

TARGET INLINE NAME(Quad) NAME(max_quads)(NAME(Quad) x, NAME(Quad) y) {
#ifdef __SSE2__
    return _mm_max_ps(x, y);
#else
    const NAME(QuadMask) is_larger = x > y;
    return (NAME(Quad))((is_larger & (NAME(QuadMask))x) | (~is_larger & (NAME(QuadMask))y));
#endif
}

TARGET INLINE double MAX_OF_SINGLES(Singles x) {
    const NAME(Quads) parts = {x};
    NAME(Quad) most = parts.quads[0];
    for (int quad = 1; quad < SINGLE_LANES / 4; quad++) most = NAME(max_quads)(most, parts.quads[quad]);
    most = NAME(max_quads)(most, (NAME(Quad)){most[2], most[3], most[2], most[3]});
    return NAME(max_quads)(most, (NAME(Quad)){most[1], most[1], most[1], most[1]})[0];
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

/* Elements are loaded a STEP at a time, as two vectors. */
#define STEP (2 * SINGLE_LANES)
#define FOR_BOTH_HALVES _Pragma("GCC unroll 2") for (int half = 0; half < 2; half++)

/* A bfloat16 is the upper half of a float32. So the quickest way to load a step is as the elements
 * at even places, and those at odd places. That is for loops to which the order is of no account. */
#define SHUFFLED_BFLOAT16 TYPES

TARGET INLINE Singles LOAD_SINGLES(const char *data, const int type, size_t step, const int half) {
    const size_t i = step + half * SINGLE_LANES;
    if (type == SHUFFLED_BFLOAT16) {
        const NAME(Words) words = (NAME(Words))SINGLES_AT(data + 2 * step);
        return (Singles)(half ? words & 0xffff0000u : words << 16);
    }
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
    DECODE_THE_REST(values->type)
}

/* As `block`, for LOAD_SINGLES. The scratch holds float32. */
TARGET INLINE NAME(Block) NAME(single_block)(
    const Pair *pair, size_t start, size_t count, float *e, float *a
) {
    const unsigned first = pair->expected.type, second = pair->actual.type;
    int is_loadable = first == BFLOAT16 && second == BFLOAT16;
#ifdef SINGLES_OF_FLOAT16
    is_loadable = first <= FLOAT32 && second <= FLOAT32 &&
                  (first == second || first == FLOAT32 || second == FLOAT32);
#endif
    if (is_loadable)
        return (NAME(Block)){
            pair->expected.data + start * WIDTHS[first],
            pair->actual.data + start * WIDTHS[second],
            BOTH(first, second),
        };
    NAME(decode_singles)(&pair->expected, start, count, e);
    NAME(decode_singles)(&pair->actual, start, count, a);
    return (NAME(Block)){(const char *)e, (const char *)a, BOTH(FLOAT32, FLOAT32)};
}

#define FOR_ITS_SINGLES(block, function, ...)                                                 \
    switch (block.types) {                                                                    \
    case BOTH(BFLOAT16, BFLOAT16):                                                            \
        function(block, SHUFFLED_BFLOAT16, SHUFFLED_BFLOAT16, __VA_ARGS__);                   \
        break;                                                                                \
    case BOTH(FLOAT16, FLOAT16): function(block, FLOAT16, FLOAT16, __VA_ARGS__); break;       \
    case BOTH(FLOAT32, BFLOAT16): function(block, FLOAT32, BFLOAT16, __VA_ARGS__); break;     \
    case BOTH(FLOAT32, FLOAT16): function(block, FLOAT32, FLOAT16, __VA_ARGS__); break;       \
    case BOTH(BFLOAT16, FLOAT32): function(block, BFLOAT16, FLOAT32, __VA_ARGS__); break;     \
    case BOTH(FLOAT16, FLOAT32): function(block, FLOAT16, FLOAT32, __VA_ARGS__); break;       \
    default: function(block, FLOAT32, FLOAT32, __VA_ARGS__);                                  \
    }
