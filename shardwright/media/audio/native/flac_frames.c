// The fast path for common FLAC files: check every frame, or decode only the frames of a span.
// The check parses every code and both checksums, but omits the arithmetic that makes samples.
// Each function only ever succeeds or says "ask libsndfile", so an unusual file needs no code here.

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

INLINE uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

// Each builds on those before it.
#include "bits.h"
#include "frames.h"
#include "samples.h"

FOR_EACH_PROCESSOR static bool check_file(const uint8_t *data, uint64_t size) {
    Reader in = {data, size, 0};
    Stream stream;
    if (!read_stream(&in, &stream)) return false;
    for (uint64_t number = 0; number * stream.block < stream.samples; number++) {
        Frame frame;
        Predictor predictors[LANES];
        if (!read_frame(&in, &stream, number, &frame, predictors, NULL)) return false;
    }
    return in.bit == 8 * size;
}

// `count` is the number of floats in `out`.
FOR_EACH_PROCESSOR static bool decode_file(const uint8_t *data, uint64_t size, uint64_t start,
                                           float *out, uint64_t count) {
    Reader in = {data, size, 0};
    Stream stream;
    if (!read_stream(&in, &stream) || stream.depth % 8 || count % stream.channels) return false;
    uint64_t length = count / stream.channels;
    if (start > stream.samples || length > stream.samples - start) return false;
    int32_t *values = calloc((stream.block + MAX_ORDER) * LANES, sizeof *values);
    bool is_valid = values && decode_span(&in, &stream, start, start + length, values, out);
    free(values);
    return is_valid;
}

static PyObject *check(PyObject *module, PyObject *argument) {
    Py_buffer view;
    if (PyObject_GetBuffer(argument, &view, PyBUF_SIMPLE)) return NULL;
    bool is_valid;
    Py_BEGIN_ALLOW_THREADS
    is_valid = check_file(view.buf, view.len);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&view);
    return PyBool_FromLong(is_valid);
}

static PyObject *decode(PyObject *module, PyObject *arguments) {
    const uint8_t *data;
    Py_ssize_t size;
    unsigned long long start;
    Py_buffer out;
    if (!PyArg_ParseTuple(arguments, "y#Kw*", &data, &size, &start, &out)) return NULL;
    bool is_valid;
    Py_BEGIN_ALLOW_THREADS
    is_valid = decode_file(data, size, start, out.buf, out.len / sizeof(float));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&out);
    return PyBool_FromLong(is_valid);
}

static PyMethodDef methods[] = {
    {"check", check, METH_O, NULL}, {"decode", decode, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_flac_frames", NULL, -1, methods};

PyMODINIT_FUNC PyInit__flac_frames(void) {
    make_tables();
    return PyModule_Create(&definition);
}
