/* Every statistic of a pair of float arrays in one pass, computed in float64.
 *
 * NaN, infinity and overflow are not handled here: they leave a sum that is not finite, and the
 * caller then takes the chunk to the NumPy twin.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TYPES };
static const size_t WIDTHS[TYPES] = {2, 2, 4, 8};

/* The loops note only the block that holds the worst and the first failing element. */
#define BLOCK 2048
#define RELATIVE_FLOOR 1e-6

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif

typedef struct {
    const char *expected, *actual;
    int expected_type, actual_type, identical;
    double rtol, atol;
    double shift; /* squares are summed around it, or a constant error would have a noisy std */
} Input;

typedef struct {
    double mismatched, max_abs, min_abs, sum_abs, squares_abs, max_rel, sum_rel, excess;
    double sum_expected, sum_actual, squares_expected, squares_actual, dot, peak;
    size_t worst, first_mismatch;
} Sums;

typedef void Loop(const Input *, size_t start, size_t stop, Sums *);

INLINE double from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE double load_portable(const char *data, int type, size_t i) {
    uint16_t half;
    uint32_t single;
    double value;
    switch (type) {
    case FLOAT64:
        memcpy(&value, data + 8 * i, 8);
        return value;
    case FLOAT32:
        memcpy(&single, data + 4 * i, 4);
        return from_bits(single);
    case BFLOAT16:
        memcpy(&half, data + 2 * i, 2);
        return from_bits((uint32_t)half << 16);
    default:
        memcpy(&half, data + 2 * i, 2);
        single = half & 0x7fff;
        if (single >= 0x7c00) return NAN;
        value = single < 0x400 ? single * 0x1p-24 : from_bits((single << 13) + (112u << 23));
        return half & 0x8000 ? -value : value;
    }
}

#define NAME(name) name##_portable
#define TARGET
#define VECTOR double
#define SPLAT(x) (x)
#define ABS(x) fabs(x)
#define MAX(x, y) ((x) > (y) ? (x) : (y))
#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define MULTIPLY_ADD(x, y, sum) ((x) * (y) + (sum))
#define COUNT_GREATER(x, y, count) ((count) + ((x) > (y)))
#include "kernel_loop.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define X86
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
TARGET INLINE __m256d load_avx2(const char *data, int type, size_t i) {
    if (type == FLOAT64) return _mm256_loadu_pd((const double *)(data + 8 * i));
    if (type == FLOAT32) return _mm256_cvtps_pd(_mm_loadu_ps((const float *)(data + 4 * i)));
    __m128i halves = _mm_loadl_epi64((const __m128i *)(data + 2 * i));
    if (type == FLOAT16) return _mm256_cvtps_pd(_mm_cvtph_ps(halves));
    return _mm256_cvtps_pd(_mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), halves)));
}
#define NAME(name) name##_avx2
#define VECTOR __m256d
#define SPLAT _mm256_set1_pd
#define ABS(x) _mm256_andnot_pd(SPLAT(-0.0), x)
#define MAX _mm256_max_pd
#define MIN _mm256_min_pd
#define MULTIPLY_ADD _mm256_fmadd_pd
#define COUNT_GREATER(x, y, count) \
    ((count) + _mm256_and_pd(_mm256_cmp_pd(x, y, _CMP_GT_OQ), SPLAT(1.0)))
#include "kernel_loop.h"

#define TARGET __attribute__((target("avx512f,avx2,fma,f16c")))
TARGET INLINE __m512d load_avx512(const char *data, int type, size_t i) {
    if (type == FLOAT64) return _mm512_loadu_pd(data + 8 * i);
    if (type == FLOAT32) return _mm512_cvtps_pd(_mm256_loadu_ps((const float *)(data + 4 * i)));
    __m128i halves = _mm_loadu_si128((const __m128i *)(data + 2 * i));
    if (type == FLOAT16) return _mm512_cvtps_pd(_mm256_cvtph_ps(halves));
    __m256i singles = _mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
    return _mm512_cvtps_pd(_mm256_castsi256_ps(singles));
}
#define NAME(name) name##_avx512
#define VECTOR __m512d
#define SPLAT _mm512_set1_pd
#define ABS _mm512_abs_pd
#define MAX _mm512_max_pd
#define MIN _mm512_min_pd
#define MULTIPLY_ADD _mm512_fmadd_pd
#define COUNT_GREATER(x, y, count) \
    _mm512_mask_add_pd(count, _mm512_cmp_pd_mask(x, y, _CMP_GT_OQ), count, SPLAT(1.0))
#include "kernel_loop.h"

static Loop *const LOOPS[] = {loop_portable, loop_avx2, loop_avx512};
#else
static Loop *const LOOPS[] = {loop_portable};
#endif

/* How many of LOOPS this processor can run. */
static int usable_loops(void) {
#ifdef X86
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") ? 3 : 2;
#endif
    return 1;
}

INLINE double expected_at(const Input *in, size_t i) {
    return load_portable(in->expected, in->expected_type, i);
}

INLINE double actual_at(const Input *in, size_t i) {
    return load_portable(in->actual, in->actual_type, i);
}

INLINE double error_at(const Input *in, size_t i) {
    return fabs(actual_at(in, i) - expected_at(in, i));
}

static void run(Input *in, size_t count, Loop *loop, Sums *sums) {
    size_t whole = count - count % 8, *i;
    in->identical = in->expected_type == in->actual_type &&
                    !memcmp(in->expected, in->actual, count * WIDTHS[in->actual_type]);
    in->shift = error_at(in, 0);
    sums->min_abs = in->shift;
    loop(in, 0, whole, sums);
    loop_portable(in, whole, count, sums);
    if (!isfinite(sums->sum_abs)) return;
    for (i = &sums->worst; *i + 1 < count && error_at(in, *i) != sums->max_abs;) ++*i;
    if (!sums->mismatched) return;
    for (i = &sums->first_mismatch; *i + 1 < count; ++*i)
        if (error_at(in, *i) > in->atol + in->rtol * fabs(expected_at(in, *i))) break;
}

static PyObject *sums(PyObject *module, PyObject *args) {
    Py_buffer expected, actual;
    Input in;
    Sums s = {0};
    unsigned types[2], loop;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(args, "y*Iy*IddI", &expected, &types[0], &actual, &types[1], &in.rtol,
                          &in.atol, &loop))
        return NULL;
    int known = types[0] < TYPES && types[1] < TYPES && loop < (unsigned)usable_loops();
    size_t count = known ? expected.len / WIDTHS[types[0]] : 0;
    if (count && count == actual.len / WIDTHS[types[1]]) {
        in.expected = expected.buf, in.expected_type = types[0];
        in.actual = actual.buf, in.actual_type = types[1];
        Py_BEGIN_ALLOW_THREADS
        run(&in, count, LOOPS[loop], &s);
        Py_END_ALLOW_THREADS
        result = Py_BuildValue(
            "ddddddddddddddd(ndd)(ndd)", s.mismatched, s.max_abs, s.min_abs, s.sum_abs,
            s.squares_abs, in.shift, s.max_rel, s.sum_rel, s.excess, s.sum_expected, s.sum_actual,
            s.squares_expected, s.squares_actual, s.dot, s.peak,
            (Py_ssize_t)s.worst, expected_at(&in, s.worst), actual_at(&in, s.worst),
            (Py_ssize_t)s.first_mismatch, expected_at(&in, s.first_mismatch),
            actual_at(&in, s.first_mismatch));
    } else {
        PyErr_SetString(PyExc_ValueError, "needs two arrays of one length and of known types");
    }
    PyBuffer_Release(&expected);
    PyBuffer_Release(&actual);
    return result;
}

static PyMethodDef METHODS[] = {{"sums", sums, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, METHODS};

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *module = PyModule_Create(&MODULE);
    if (module && PyModule_AddIntConstant(module, "USABLE_LOOPS", usable_loops()) < 0)
        Py_CLEAR(module);
    return module;
}
