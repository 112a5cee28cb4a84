/* Two ways of moving bytes that Python and NumPy do slowly. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

/* Many short reads of one file, without a trip through Python for each.
 * Returns False on any short or failed read; the caller then reads again and names the fault. */
static PyObject *read_runs(PyObject *module, PyObject *args) {
    int descriptor, whole = 1;
    Py_buffer buffer, offsets;
    if (!PyArg_ParseTuple(args, "iw*y*", &descriptor, &buffer, &offsets)) return NULL;
    Py_ssize_t count = offsets.len / sizeof(int64_t), run = count ? buffer.len / count : 0;
    const int64_t *starts = offsets.buf;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count && whole; i++)
        whole = pread(descriptor, (char *)buffer.buf + i * run, run, starts[i]) == run;
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    PyBuffer_Release(&offsets);
    return PyBool_FromLong(whole);
}

/* A square goes through a small buffer, so that both matrices are touched by whole cache lines.
 * Riffling its halves five times transposes it, and compilers do that with vector instructions. */
#define SIDE 32
#define HALF (SIDE * SIDE / 2)
#define TRANSPOSE(type)                                                                        \
    for (Py_ssize_t row = 0; row < rows; row += SIDE)                                          \
        for (Py_ssize_t column = 0; column < columns; column += SIDE) {                        \
            type even[2 * HALF], odd[2 * HALF];                                                \
            const size_t line = SIDE * sizeof(type);                                           \
            for (int i = 0; i < SIDE; i++)                                                     \
                memcpy(even + i * SIDE, from + (column + i) * from_step + row * sizeof(type), line); \
            RIFFLE(even, odd) RIFFLE(odd, even) RIFFLE(even, odd) RIFFLE(odd, even) RIFFLE(even, odd) \
            for (int i = 0; i < SIDE; i++)                                                     \
                memcpy(to + (row + i) * to_step + column * sizeof(type), odd + i * SIDE, line); \
        }
#define RIFFLE(in, out) \
    for (size_t i = 0; i < HALF; i++) out[2 * i] = in[i], out[2 * i + 1] = in[HALF + i];

/* Copies a matrix whose columns are runs of memory into one whose rows are.
 * Both sizes must be multiples of SIDE. */
static PyObject *turn(PyObject *module, PyObject *args) {
    PyObject *given[2];
    Py_buffer source, target;
    if (!PyArg_ParseTuple(args, "OO", given, given + 1)) return NULL;
    if (PyObject_GetBuffer(given[0], &source, PyBUF_STRIDED_RO) < 0) return NULL;
    if (PyObject_GetBuffer(given[1], &target, PyBUF_STRIDED) < 0) {
        PyBuffer_Release(&source);
        return NULL;
    }
    Py_ssize_t width = source.itemsize;
    int fits = source.ndim == 2 && target.ndim == 2 && target.itemsize == width &&
               (width == 1 || width == 2 || width == 4 || width == 8) &&
               source.shape[0] == target.shape[0] && source.shape[1] == target.shape[1] &&
               source.shape[0] % SIDE == 0 && source.shape[1] % SIDE == 0 &&
               source.strides[0] == width && target.strides[1] == width;
    if (fits) {
        const Py_ssize_t rows = source.shape[0], columns = source.shape[1];
        const Py_ssize_t from_step = source.strides[1], to_step = target.strides[0];
        const char *from = source.buf;
        char *to = target.buf;
        Py_BEGIN_ALLOW_THREADS
        if (width == 1) TRANSPOSE(uint8_t)
        if (width == 2) TRANSPOSE(uint16_t)
        if (width == 4) TRANSPOSE(uint32_t)
        if (width == 8) TRANSPOSE(uint64_t)
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    return PyBool_FromLong(fits);
}

static PyMethodDef METHODS[] = {
    {"read_runs", read_runs, METH_VARARGS, NULL}, {"turn", turn, METH_VARARGS, NULL}, {NULL},
};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_moves", NULL, 0, METHODS};

PyMODINIT_FUNC PyInit__moves(void) { return PyModule_Create(&MODULE); }
