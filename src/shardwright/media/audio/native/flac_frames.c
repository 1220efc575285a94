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

typedef struct {
    Py_buffer data, out;
    unsigned long long start;
    bool done;
} Span;

// It takes many spans at once, since threads lose time whenever they compete for the GIL.
static PyObject *decode_spans(PyObject *module, PyObject *list) {
    Py_ssize_t count = PyList_Size(list), parsed = 0;
    if (count < 0) return NULL;
    Span *spans = calloc(count + 1, sizeof *spans);
    if (!spans) return PyErr_NoMemory();
    for (Span *span = spans; parsed < count; span++, parsed++)
        if (!PyArg_Parse(PyList_GetItem(list, parsed), "(y*Kw*)", &span->data, &span->start, &span->out))
            break;
    PyObject *result = parsed == count ? PyList_New(count) : NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Span *span = spans; result && span < spans + count; span++)
        span->done = decode_file(span->data.buf, span->data.len, span->start, span->out.buf,
                                 span->out.len / sizeof(float));
    Py_END_ALLOW_THREADS
    for (Py_ssize_t k = 0; k < count; k++) {
        if (result) PyList_SetItem(result, k, PyBool_FromLong(spans[k].done));
        PyBuffer_Release(&spans[k].data);
        PyBuffer_Release(&spans[k].out);
    }
    free(spans);
    return result;
}

static PyMethodDef methods[] = {
    {"check", check, METH_O, NULL}, {"decode_spans", decode_spans, METH_O, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_flac_frames", NULL, -1, methods};

PyMODINIT_FUNC PyInit__flac_frames(void) {
    make_tables();
    return PyModule_Create(&definition);
}
