/* Stored elements as doubles. */

#define BY_VECTORS(load) \
    for (; i + LANES <= count; i += LANES) AT(out + i) = load(data + i * width)
#define ONE_BY_ONE(type, value)                      \
    for (; i < count; i++) {                         \
        type x;                                      \
        memcpy(&x, data + i * sizeof x, sizeof x);   \
        out[i] = value;                              \
    }                                                \
    break

/* From element `i` on, into `out` of float64 or of float32. */
#define DECODE_THE_REST(type)                                            \
    switch (type) {                                                      \
    case BFLOAT16: ONE_BY_ONE(uint16_t, from_bits((uint32_t)x << 16));   \
    case FLOAT16: ONE_BY_ONE(uint16_t, from_half(x));                    \
    case FLOAT32: ONE_BY_ONE(float, x);                                  \
    case FLOAT64: ONE_BY_ONE(double, x);                                 \
    case INT8: ONE_BY_ONE(int8_t, x);                                    \
    case UINT8: ONE_BY_ONE(uint8_t, x);                                  \
    case INT16: ONE_BY_ONE(int16_t, x);                                  \
    case UINT16: ONE_BY_ONE(uint16_t, x);                                \
    case INT32: ONE_BY_ONE(int32_t, x);                                  \
    case UINT32: ONE_BY_ONE(uint32_t, x);                                \
    case INT64: ONE_BY_ONE(int64_t, x);                                  \
    case UINT64: ONE_BY_ONE(uint64_t, x);                                \
    }

/* The last vector is completed with `padding`. */
TARGET static void DECODE(
    const Values *values, size_t start, size_t count, double padding, double *restrict out
) {
    const size_t width = WIDTHS[values->type];
    const char *restrict data = values->data + start * width;
    const double *restrict table = values->table;
    size_t i = 0;
#ifdef LOAD_FLOAT32
    if (values->type == BFLOAT16) BY_VECTORS(LOAD_BFLOAT16);
    if (values->type == FLOAT16) BY_VECTORS(LOAD_FLOAT16);
    if (values->type == FLOAT32) BY_VECTORS(LOAD_FLOAT32);
#endif
    if (values->type == CODED)
#pragma GCC unroll 8
        for (; i < count; i++) out[i] = table[(uint8_t)data[i]];
    DECODE_THE_REST(values->type)
    for (i = count; i % LANES; i++) out[i] = padding;
}

/* The busiest loops load the usual floats themselves, and so save a trip through scratch. Such a
 * loop is inlined once for each constant `type`. */
TARGET INLINE Vector LOAD(const char *data, const int type, size_t i) {
#ifdef LOAD_FLOAT32
    if (type == BFLOAT16) return LOAD_BFLOAT16(data + 2 * i);
    if (type == FLOAT16) return LOAD_FLOAT16(data + 2 * i);
    if (type == FLOAT32) return LOAD_FLOAT32(data + 4 * i);
#endif
    return AT(data + 8 * i);
}

/* A block of both sides, as LOAD can take it: where it lies, or else decoded into scratch. */
typedef struct {
    const char *expected, *actual;
    int types;
} NAME(Block);

#define BOTH(expected, actual) ((expected) * TYPES + (actual))

TARGET INLINE NAME(Block) NAME(block)(
    const Pair *pair, size_t start, size_t count, double padding, double *e, double *a
) {
#ifdef LOAD_FLOAT32
    const unsigned first = pair->expected.type, second = pair->actual.type;
    if (count % LANES == 0 && first <= FLOAT32 && second <= FLOAT32 &&
        (first == second || first == FLOAT32 || second == FLOAT32))
        return (NAME(Block)){
            pair->expected.data + start * WIDTHS[first],
            pair->actual.data + start * WIDTHS[second],
            BOTH(first, second),
        };
#endif
    DECODE(&pair->expected, start, count, padding, e);
    DECODE(&pair->actual, start, count, padding, a);
    return (NAME(Block)){(const char *)e, (const char *)a, BOTH(FLOAT64, FLOAT64)};
}

/* Calls `function(block, expected's type, actual's type, ...)` with constant types. */
#define FOR_ITS_TYPES(block, function, ...)                                                   \
    switch (block.types) {                                                                    \
    case BOTH(BFLOAT16, BFLOAT16): function(block, BFLOAT16, BFLOAT16, __VA_ARGS__); break;   \
    case BOTH(FLOAT16, FLOAT16): function(block, FLOAT16, FLOAT16, __VA_ARGS__); break;       \
    case BOTH(FLOAT32, FLOAT32): function(block, FLOAT32, FLOAT32, __VA_ARGS__); break;       \
    case BOTH(FLOAT32, BFLOAT16): function(block, FLOAT32, BFLOAT16, __VA_ARGS__); break;     \
    case BOTH(FLOAT32, FLOAT16): function(block, FLOAT32, FLOAT16, __VA_ARGS__); break;       \
    case BOTH(BFLOAT16, FLOAT32): function(block, BFLOAT16, FLOAT32, __VA_ARGS__); break;     \
    case BOTH(FLOAT16, FLOAT32): function(block, FLOAT16, FLOAT32, __VA_ARGS__); break;       \
    default: function(block, FLOAT64, FLOAT64, __VA_ARGS__);                                  \
    }
