/* The loops, once for each instruction set. A set defines the few operations that the compiler's
 * own vector arithmetic lacks, and then includes loops.h.
 */
#include "types.h"

#define NAME(name) name##_portable
#define LABEL "portable"
#define TARGET
#define LANES 2
#define MAX(x, y) SELECT((x) > (y), x, y)
#define MIN(x, y) SELECT((x) < (y), x, y)
#define MULTIPLY_ADD(x, y, sum) ((x) * (y) + (sum))
#define ALL_AT_MOST(x, y) (((x)[0] <= (y)[0]) & ((x)[1] <= (y)[1]))
#define MAX_SINGLES(x, y) SELECT_SINGLES((x) > (y), x, y)
#define MIN_SINGLES(x, y) SELECT_SINGLES((x) < (y), x, y)
#define MULTIPLY_ADD_SINGLES MULTIPLY_ADD
#ifdef __SSE2__
#include <emmintrin.h>
#undef MAX
#undef MIN
#define MAX _mm_max_pd
#define MIN _mm_min_pd
#undef MAX_SINGLES
#undef MIN_SINGLES
#define MAX_SINGLES _mm_max_ps
#define MIN_SINGLES _mm_min_ps
#define ANY_SINGLE(mask) _mm_movemask_ps((__m128)(mask))
#else
#define ANY_SINGLE(mask) ((mask)[0] | (mask)[1] | (mask)[2] | (mask)[3])
#endif
#include "loops.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define NAME(name) name##_avx2
#define LABEL "avx2"
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 4
#define MAX _mm256_max_pd
#define MIN _mm256_min_pd
#define MULTIPLY_ADD _mm256_fmadd_pd
#define ALL_AT_MOST(x, y) !_mm256_movemask_pd(_mm256_cmp_pd(x, y, _CMP_NLE_UQ))
#define HALVES(p) _mm_loadl_epi64((const __m128i *)(p))
#define LOAD_FLOAT32(p) _mm256_cvtps_pd(_mm_loadu_ps((const float *)(p)))
#define LOAD_FLOAT16(p) _mm256_cvtps_pd(_mm_cvtph_ps(HALVES(p)))
#define LOAD_BFLOAT16(p) _mm256_cvtps_pd((__m128)_mm_unpacklo_epi16(_mm_setzero_si128(), HALVES(p)))
#define MAX_SINGLES _mm256_max_ps
#define MIN_SINGLES _mm256_min_ps
#define MULTIPLY_ADD_SINGLES _mm256_fmadd_ps
#define ANY_SINGLE(mask) _mm256_movemask_ps((__m256)(mask))
#define SINGLES_OF_FLOAT16(p) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p)))
#define SINGLES_OF_BFLOAT16(p) \
    (__m256) _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)(p))), 16)
#include "loops.h"

#define NAME(name) name##_avx512
#define LABEL "avx512"
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")))
#define LANES 8
#define MAX _mm512_max_pd
#define MIN _mm512_min_pd
#define MULTIPLY_ADD _mm512_fmadd_pd
#define ALL_AT_MOST(x, y) !_mm512_cmp_pd_mask(x, y, _CMP_NLE_UQ)
#define HALVES(p) _mm_loadu_si128((const __m128i *)(p))
#define LOAD_FLOAT32(p) _mm512_cvtps_pd(_mm256_loadu_ps((const float *)(p)))
#define LOAD_FLOAT16(p) _mm512_cvtps_pd(_mm256_cvtph_ps(HALVES(p)))
#define LOAD_BFLOAT16(p) \
    _mm512_cvtps_pd((__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(HALVES(p)), 16))
#define MAX_SINGLES _mm512_max_ps
#define MIN_SINGLES _mm512_min_ps
#define MULTIPLY_ADD_SINGLES _mm512_fmadd_ps
#define ANY_SINGLE(mask) _mm512_movepi32_mask((__m512i)(mask))
#define SINGLES_OF_FLOAT16(p) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p)))
#define SINGLES_OF_BFLOAT16(p) \
    (__m512) _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(p))), 16)
#include "loops.h"

static const Loops *const LOOPS[] = {&LOOPS_portable, &LOOPS_avx2, &LOOPS_avx512};

/* How many of LOOPS this processor can run. */
static unsigned usable_loops(void) {
    if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return 1;
    int wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return wide ? 3 : 2;
}

#elif defined(__aarch64__) && defined(__ARM_NEON) && !defined(__ARM_BIG_ENDIAN)
#include <arm_neon.h>

INLINE uint16x4_t two_halves(const char *p) {
    uint32_t both;
    memcpy(&both, p, sizeof both);
    return vreinterpret_u16_u32(vdup_n_u32(both));
}

#define NAME(name) name##_neon
#define LABEL "neon"
#define TARGET
#define LANES 2
#define MAX vmaxq_f64
#define MIN vminq_f64
#define MULTIPLY_ADD(x, y, sum) vfmaq_f64(sum, x, y)
#define ALL_AT_MOST(x, y) vminvq_u32(vreinterpretq_u32_u64(vcleq_f64(x, y)))
#define WIDENED(singles) vcvt_f64_f32(vget_low_f32(singles))
#define LOAD_FLOAT32(p) vcvt_f64_f32(vreinterpret_f32_u8(vld1_u8((const uint8_t *)(p))))
#define LOAD_FLOAT16(p) WIDENED(vcvt_f32_f16(vreinterpret_f16_u16(two_halves(p))))
#define LOAD_BFLOAT16(p) WIDENED(vreinterpretq_f32_u32(vshll_n_u16(two_halves(p), 16)))
#define MAX_SINGLES vmaxq_f32
#define MIN_SINGLES vminq_f32
#define MULTIPLY_ADD_SINGLES(x, y, sum) vfmaq_f32(sum, x, y)
#define ANY_SINGLE(mask) vmaxvq_u32((uint32x4_t)(mask))
#define FOUR_HALVES(p) vreinterpret_u16_u8(vld1_u8((const uint8_t *)(p)))
#define SINGLES_OF_FLOAT16(p) vcvt_f32_f16(vreinterpret_f16_u16(FOUR_HALVES(p)))
#define SINGLES_OF_BFLOAT16(p) vreinterpretq_f32_u32(vshll_n_u16(FOUR_HALVES(p), 16))
#include "loops.h"

static const Loops *const LOOPS[] = {&LOOPS_portable, &LOOPS_neon};
static unsigned usable_loops(void) { return 2; }

#else
static const Loops *const LOOPS[] = {&LOOPS_portable};
static unsigned usable_loops(void) { return 1; }
#endif
