/* Every loop, for the instruction set that processors.h has just described. */

typedef double NAME(Vector) __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
typedef int64_t NAME(Mask) __attribute__((vector_size(8 * LANES)));
typedef uint64_t NAME(Bits) __attribute__((vector_size(8 * LANES)));
#define Bits NAME(Bits)
#define Vector NAME(Vector)
#define Mask NAME(Mask)

#define AT(pointer) (*(Vector *)(pointer))
#define SPLAT(x) ((double)(x) - (Vector){0})
#define ABS(x) ((Vector)((Mask)(x) & INT64_MAX))
#define FINITE(x) ((Mask)(ABS(x) < INFINITY))
#define KEEP(mask, x) ((Vector)((Mask)(mask) & (Mask)(x))) /* x where the mask holds, else 0 */
#define SELECT(mask, x, y) ((Vector)(((Mask)(mask) & (Mask)(x)) | (~(Mask)(mask) & (Mask)(y))))
#define ONES(mask) KEEP(mask, SPLAT(1.0))

#define SUM_OF NAME(sum_of)
#define MAX_OF NAME(max_of)
#define DECODE NAME(decode)
#define LOAD NAME(load)

TARGET INLINE double SUM_OF(Vector x) {
    double lanes[LANES];
    memcpy(lanes, &x, sizeof lanes);
    for (int half = LANES / 2; half; half /= 2)
        for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    return lanes[0];
}

TARGET INLINE double MAX_OF(Vector x) {
    double most = x[0];
    for (int lane = 1; lane < LANES; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
}

#include "decode.h"
#include "singles.h"
#include "quick_tally.h"
#include "tally.h"
#include "rows.h"
#include "groups.h"
#include "logits.h"
#include "spread.h"
#include "product.h"

static const Loops NAME(LOOPS) = {
    LABEL, NAME(tally), NAME(row_sums), NAME(group_sums), NAME(logits),
    NAME(project), NAME(project_failures), NAME(multiply), NAME(spread), NAME(bin),
};

#undef NAME
#undef LABEL
#undef TARGET
#undef LANES
#undef MAX
#undef MIN
#undef MULTIPLY_ADD
#undef ALL_AT_MOST
#undef HALVES
#undef LOAD_FLOAT32
#undef LOAD_FLOAT16
#undef LOAD_BFLOAT16
#undef MAX_SINGLES
#undef MIN_SINGLES
#undef MULTIPLY_ADD_SINGLES
#undef ANY_SINGLE
#undef SINGLES_OF_FLOAT16
#undef SINGLES_OF_BFLOAT16
