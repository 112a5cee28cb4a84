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

/* A square goes through small buffers, so that both matrices are touched by whole cache lines.
 * There it is transposed in tiles that are one vector wide. */
#define SIDE 32
#define VECTOR_BYTES 16
#define TRANSPOSE(type)                                                                         \
    for (Py_ssize_t column = 0; column < columns; column += SIDE)                               \
        for (Py_ssize_t row = 0; row < rows; row += SIDE) {                                     \
            type square[SIDE][SIDE], turned[SIDE][SIDE];                                        \
            for (int i = 0; i < SIDE; i++)                                                      \
                memcpy(square[i], from + (column + i) * from_step + row * sizeof(type), sizeof *square); \
            TRANSPOSE_TILES(type)                                                               \
            for (int i = 0; i < SIDE; i++)                                                      \
                memcpy(to + (row + i) * to_step + column * sizeof(type), turned[i], sizeof *turned); \
        }

/* Riffling a tile's halves log2(TILE) times transposes it. Compilers do that with vector instructions. */
#define TRANSPOSE_TILES(type)                                                                   \
    enum { TILE = VECTOR_BYTES / sizeof(type), HALF = TILE * TILE / 2 };                        \
    for (int left = 0; left < SIDE; left += TILE)                                               \
        for (int top = 0; top < SIDE; top += TILE) {                                            \
            type tile[2 * HALF], riffled[2 * HALF];                                             \
            for (int i = 0; i < TILE; i++) memcpy(tile + i * TILE, square[top + i] + left, VECTOR_BYTES); \
            for (int done = 1; done < TILE; done *= 2) {                                        \
                for (int i = 0; i < HALF; i++) riffled[2 * i] = tile[i], riffled[2 * i + 1] = tile[HALF + i]; \
                memcpy(tile, riffled, sizeof tile);                                             \
            }                                                                                   \
            for (int i = 0; i < TILE; i++) memcpy(turned[left + i] + top, tile + i * TILE, VECTOR_BYTES); \
        }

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
