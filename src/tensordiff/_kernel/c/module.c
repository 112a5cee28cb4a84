/* The loops as Python functions. Every size is checked here, before a loop trusts it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "processors.h"

#define MOST_BUFFERS 12
#define WITHOUT_GIL(call) Py_BEGIN_ALLOW_THREADS call; Py_END_ALLOW_THREADS

/* The buffers that one call has borrowed. A failure is kept until `finish` raises it. */
typedef struct {
    Py_buffer views[MOST_BUFFERS];
    int count, failed;
} Call;

static void need(Call *call, int condition) { call->failed |= !condition; }

static void *borrow(Call *call, PyObject *object, int flags, size_t *length) {
    Py_buffer *view = call->views + call->count;
    *length = 0;
    need(call, !call->failed && PyObject_GetBuffer(object, view, flags) == 0);
    if (call->failed) return NULL;
    call->count++;
    *length = view->len;
    return view->buf;
}

static void *eight_byte_items(Call *call, PyObject *object, int flags, size_t wanted) {
    size_t length;
    void *items = borrow(call, object, flags, &length);
    need(call, length == 8 * wanted);
    return items;
}

/* From (data, type, table). */
static Values values_of(Call *call, PyObject *operand, size_t *count) {
    Values values = {0};
    PyObject *data, *table;
    *count = 0;
    need(call, !call->failed && PyArg_ParseTuple(operand, "OIO", &data, &values.type, &table) &&
                   values.type < TYPES);
    if (call->failed) return values;
    values.data = borrow(call, data, PyBUF_SIMPLE, count);
    if (values.type == CODED) { /* 256 values in float64, and then the same in float32 */
        values.table = eight_byte_items(call, table, PyBUF_SIMPLE, 256 + 128);
        if (call->failed) return values;
        values.single_table = (const float *)(values.table + 256);
        if (is_table_of(values.table, half_of_e4m3, E4M3_OVER_HALF)) values.codes = E4M3;
        if (is_table_of(values.table, half_of_e5m2, 1)) values.codes = E5M2;
    }
    *count /= WIDTHS[values.type];
    return values;
}

/* From (expected, actual, rtol, atol, equal_nan). */
static Pair pair_of(Call *call, PyObject *tuple) {
    Pair pair = {0};
    PyObject *expected, *actual;
    size_t other_count;
    need(call, PyArg_ParseTuple(tuple, "OOddp", &expected, &actual, &pair.rtol, &pair.atol,
                                &pair.equal_nan));
    if (call->failed) return pair;
    pair.expected = values_of(call, expected, &pair.count);
    pair.actual = values_of(call, actual, &other_count);
    need(call, pair.count == other_count);
    return pair;
}

/* From (width, row weights, column weights, sums by row, sums by column). */
static Projection projection_of(Call *call, PyObject *tuple, size_t count) {
    Projection p = {0};
    Py_ssize_t width;
    PyObject *arrays[4];
    need(call, !call->failed &&
                   PyArg_ParseTuple(tuple, "nOOOO", &width, arrays, arrays + 1, arrays + 2, arrays + 3) &&
                   width > 0 && count % width == 0);
    if (call->failed) return p;
    p.width = width;
    p.row_weights = eight_byte_items(call, arrays[0], PyBUF_SIMPLE, count / width);
    p.column_weights = eight_byte_items(call, arrays[1], PyBUF_SIMPLE, width);
    p.by_row = eight_byte_items(call, arrays[2], PyBUF_WRITABLE, count / width);
    p.by_column = eight_byte_items(call, arrays[3], PyBUF_WRITABLE, width);
    return p;
}

/* Whether the loop may run. */
static int ready(Call *call, unsigned loops) {
    need(call, loops < usable_loops());
    return !call->failed;
}

/* Gives the buffers back. The result is a struct of doubles, as a tuple. */
static PyObject *finish(Call *call, const void *result, size_t size) {
    while (call->count) PyBuffer_Release(call->views + --call->count);
    if (call->failed && !PyErr_Occurred())
        PyErr_SetString(PyExc_ValueError, "the arrays' sizes or types do not fit");
    PyObject *tuple = call->failed ? NULL : PyTuple_New(size / sizeof(double));
    for (size_t i = 0; tuple && i < size / sizeof(double); i++) {
        PyObject *number = PyFloat_FromDouble(((const double *)result)[i]);
        if (!number || PyTuple_SetItem(tuple, i, number) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *tally(PyObject *module, PyObject *args) {
    Call call = {.count = 0};
    unsigned loops;
    PyObject *given;
    Tally result;
    if (!PyArg_ParseTuple(args, "IO", &loops, &given)) return NULL;
    Pair pair = pair_of(&call, given);
    if (ready(&call, loops)) { WITHOUT_GIL(LOOPS[loops]->tally(&pair, &result)) }
    return finish(&call, &result, sizeof result);
}

static PyObject *row_sums(PyObject *module, PyObject *args) {
    Call call = {.count = 0};
    unsigned loops;
    PyObject *given, *out;
    Py_ssize_t length, phase;
    int careful;
    FillLevels levels;
    Fills fills;
    if (!PyArg_ParseTuple(args, "IOnnp(ddd)O", &loops, &given, &length, &phase, &careful,
                          &levels.expected, &levels.actual, &levels.any, &out))
        return NULL;
    Pair pair = pair_of(&call, given);
    need(&call, 0 <= phase && phase < length);
    size_t rows = call.failed ? 0 : (phase + pair.count + length - 1) / length;
    double *sums = eight_byte_items(&call, out, PyBUF_WRITABLE, 6 * rows);
    if (ready(&call, loops)) {
        WITHOUT_GIL(fills = LOOPS[loops]->row_sums(&pair, length, phase, careful ? &levels : NULL, sums))
    }
    return finish(&call, &fills, sizeof fills);
}

static PyObject *group_sums(PyObject *module, PyObject *args) {
    Call call = {.count = 0};
    unsigned loops;
    PyObject *given, *out;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "IOnO", &loops, &given, &length, &out)) return NULL;
    Pair pair = pair_of(&call, given);
    need(&call, length > 0 && length % 8 == 0 && BLOCK % length == 0 && pair.count % length == 0);
    double *sums = eight_byte_items(&call, out, PyBUF_WRITABLE, call.failed ? 0 : pair.count / length * 5);
    if (ready(&call, loops)) { WITHOUT_GIL(LOOPS[loops]->group_sums(&pair, length, sums)) }
    return finish(&call, NULL, 0);
}

static void scale_codes(
    const uint8_t *restrict codes, const float *restrict table, const float *terms, size_t groups,
    size_t length, float *restrict out
) {
    for (size_t group = 0; group < groups; group++, codes += length, out += length) {
        const float zero = terms[group], scale = terms[groups + group], offset = terms[2 * groups + group];
        if (table)
#pragma GCC unroll 4
            for (size_t i = 0; i < length; i++) out[i] = table[codes[i]];
        else
            for (size_t i = 0; i < length; i++) out[i] = codes[i];
        for (size_t i = 0; i < length; i++) out[i] = (out[i] - zero) * scale + offset;
    }
}

/* (code, or its entry in a table - zero) * scale + offset, with those three for each group. */
static PyObject *dequantize(PyObject *module, PyObject *args) {
    Call call = {.count = 0};
    PyObject *given[4];
    size_t count, table_bytes = 1024, terms_bytes, out_bytes;
    if (!PyArg_ParseTuple(args, "OOOO", given, given + 1, given + 2, given + 3)) return NULL;
    const uint8_t *codes = borrow(&call, given[0], PyBUF_SIMPLE, &count);
    const float *table = given[1] == Py_None ? NULL : borrow(&call, given[1], PyBUF_SIMPLE, &table_bytes);
    const float *terms = borrow(&call, given[2], PyBUF_SIMPLE, &terms_bytes);
    float *out = borrow(&call, given[3], PyBUF_WRITABLE, &out_bytes);
    size_t groups = terms_bytes / (3 * sizeof(float));
    need(&call, groups && count % groups == 0 && table_bytes == 1024 && out_bytes == 4 * count);
    if (!call.failed) { WITHOUT_GIL(scale_codes(codes, table, terms, groups, count / groups, out)) }
    return finish(&call, NULL, 0);
}

static PyObject *logits(PyObject *module, PyObject *args) {
    Call call = {.count = 0};
    unsigned loops;
    PyObject *given, *out, *tables[2];
    Py_ssize_t width, k;
    if (!PyArg_ParseTuple(args, "IOnnO(OO)", &loops, &given, &width, &k, &out, tables, tables + 1))
        return NULL;
    Pair pair = pair_of(&call, given);
    need(&call, 0 < k && k <= width && k <= MOST_TOP_K && pair.count % width == 0);
    size_t rows = call.failed ? 0 : pair.count / width;
    double *figures = eight_byte_items(&call, out, PyBUF_WRITABLE, 3 * rows);
    const double *powers[2] = {NULL, NULL};
    for (int side = 0; side < 2; side++) {
        if (tables[side] == Py_None) continue;
        need(&call, WIDTHS[side ? pair.actual.type : pair.expected.type] == 2);
        powers[side] = eight_byte_items(&call, tables[side], PyBUF_SIMPLE, 65536);
    }
    if (ready(&call, loops)) {
        Logits request = {width, k, figures, figures + rows, figures + 2 * rows, {powers[0], powers[1]}};
        WITHOUT_GIL(LOOPS[loops]->logits(&pair, &request))
    }
    return finish(&call, NULL, 0);
}

static PyObject *project(PyObject *module, PyObject *args) {
    Call call = {.count = 0};
    unsigned loops;
    PyObject *given, *arrays;
    size_t count;
    if (!PyArg_ParseTuple(args, "IOO", &loops, &given, &arrays)) return NULL;
    Values values = values_of(&call, given, &count);
    Projection projection = projection_of(&call, arrays, count);
    if (ready(&call, loops)) { WITHOUT_GIL(LOOPS[loops]->project(&values, count, &projection)) }
    return finish(&call, NULL, 0);
}

static PyObject *project_failures(PyObject *module, PyObject *args) {
    Call call = {.count = 0};
    unsigned loops;
    PyObject *given, *arrays;
    if (!PyArg_ParseTuple(args, "IOO", &loops, &given, &arrays)) return NULL;
    Pair pair = pair_of(&call, given);
    Projection projection = projection_of(&call, arrays, pair.count);
    if (ready(&call, loops)) { WITHOUT_GIL(LOOPS[loops]->project_failures(&pair, &projection)) }
    return finish(&call, NULL, 0);
}

static PyObject *multiply(PyObject *module, PyObject *args) {
    Call call = {.count = 0};
    unsigned loops;
    PyObject *given, *weights, *by_row, *by_column;
    Py_ssize_t width, outputs;
    size_t count;
    if (!PyArg_ParseTuple(args, "IOnnOOO", &loops, &given, &width, &outputs, &weights, &by_row, &by_column))
        return NULL;
    Values values = values_of(&call, given, &count);
    need(&call, width > 0 && count % width == 0 && outputs > 0 && outputs <= 1024 && outputs % 4 == 0);
    size_t rows = call.failed ? 0 : (count / width + STRIP_ROWS - 1) / STRIP_ROWS * STRIP_ROWS;
    Product product = {width, outputs};
    product.weights = eight_byte_items(&call, weights, PyBUF_SIMPLE, width * outputs);
    product.by_row = eight_byte_items(&call, by_row, PyBUF_WRITABLE, rows * outputs);
    if (by_column != Py_None) product.by_column = eight_byte_items(&call, by_column, PyBUF_WRITABLE, width);
    if (ready(&call, loops)) { WITHOUT_GIL(LOOPS[loops]->multiply(&values, count, &product)) }
    return finish(&call, NULL, 0);
}

static PyObject *spread(PyObject *module, PyObject *args) {
    Call call = {.count = 0};
    unsigned loops;
    PyObject *given;
    size_t count;
    Spread result;
    if (!PyArg_ParseTuple(args, "IO", &loops, &given)) return NULL;
    Values values = values_of(&call, given, &count);
    if (ready(&call, loops)) { WITHOUT_GIL(LOOPS[loops]->spread(&values, count, &result)) }
    return finish(&call, &result, sizeof result);
}

static PyObject *bin(PyObject *module, PyObject *args) {
    Call call = {.count = 0};
    unsigned loops;
    PyObject *given, *out;
    double low, high;
    int bins;
    size_t count;
    if (!PyArg_ParseTuple(args, "IOddiO", &loops, &given, &low, &high, &bins, &out)) return NULL;
    Values values = values_of(&call, given, &count);
    need(&call, bins > 0 && isfinite(low) && isfinite(high));
    int64_t *counts = eight_byte_items(&call, out, PyBUF_WRITABLE, (size_t)bins + 1);
    if (ready(&call, loops)) { WITHOUT_GIL(LOOPS[loops]->bin(&values, count, low, high, bins, counts)) }
    return finish(&call, NULL, 0);
}

static void add_code_counts(const uint8_t *data, size_t length, int wide, int64_t *counts) {
    uint16_t code;
    if (wide)
        for (size_t i = 0; i + 2 <= length; i += 2) memcpy(&code, data + i, 2), counts[code]++;
    else
        for (size_t i = 0; i < length; i++) counts[data[i]]++;
}

/* How often each code of one or two bytes occurs. */
static PyObject *count_codes(PyObject *module, PyObject *args) {
    Call call = {.count = 0};
    PyObject *given, *out;
    int wide;
    size_t length;
    if (!PyArg_ParseTuple(args, "OpO", &given, &wide, &out)) return NULL;
    const uint8_t *data = borrow(&call, given, PyBUF_SIMPLE, &length);
    int64_t *counts = eight_byte_items(&call, out, PyBUF_WRITABLE, wide ? 65536 : 256);
    if (!call.failed) { WITHOUT_GIL(add_code_counts(data, length, wide, counts)) }
    return finish(&call, NULL, 0);
}

static PyObject *loop_names(PyObject *module, PyObject *no_args) {
    PyObject *names = PyTuple_New(usable_loops());
    for (unsigned i = 0; names && i < usable_loops(); i++) {
        PyObject *name = PyUnicode_FromString(LOOPS[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

#define METHOD(name) {#name, name, METH_VARARGS, NULL}
static PyMethodDef METHODS[] = {
    METHOD(tally), METHOD(row_sums), METHOD(logits), METHOD(project), METHOD(project_failures),
    METHOD(multiply), METHOD(group_sums), METHOD(dequantize), METHOD(spread), METHOD(bin),
    METHOD(count_codes), METHOD(loop_names), {NULL},
};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, METHODS};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModule_Create(&MODULE); }
