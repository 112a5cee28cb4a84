/* Many short reads of one file, without a trip through Python for each. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <unistd.h>

/* Returns False on any short or failed read; the caller then reads again and names the fault. */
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

static PyMethodDef METHODS[] = {{"read_runs", read_runs, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_runs", NULL, 0, METHODS};

PyMODINIT_FUNC PyInit__runs(void) { return PyModule_Create(&MODULE); }
