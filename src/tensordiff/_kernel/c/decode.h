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
    switch (values->type) {
    case BFLOAT16: ONE_BY_ONE(uint16_t, from_bits((uint32_t)x << 16));
    case FLOAT16: ONE_BY_ONE(uint16_t, from_half(x));
    case FLOAT32: ONE_BY_ONE(float, x);
    case FLOAT64: ONE_BY_ONE(double, x);
    case CODED: ONE_BY_ONE(uint8_t, table[x]);
    case INT8: ONE_BY_ONE(int8_t, x);
    case UINT8: ONE_BY_ONE(uint8_t, x);
    case INT16: ONE_BY_ONE(int16_t, x);
    case UINT16: ONE_BY_ONE(uint16_t, x);
    case INT32: ONE_BY_ONE(int32_t, x);
    case UINT32: ONE_BY_ONE(uint32_t, x);
    case INT64: ONE_BY_ONE(int64_t, x);
    case UINT64: ONE_BY_ONE(uint64_t, x);
    }
    for (i = count; i % LANES; i++) out[i] = padding;
}
