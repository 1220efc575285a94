// Decodes many TFRecord or Avro records in one call. _records.pyi describes the functions.
//
// They never reject data. They return None for anything that is damaged or unusual, and the caller
// then uses the general decoder, which either reads it or names the fault.
#include "buffers.h"
#include "crc32c.h"

#include "avro.h"
#include "example.h"
#include "framing.h"

static Input whole(const Py_buffer *view) { return (Input){view->buf, (uint8_t *)view->buf + view->len}; }

static PyObject *object_or_none(PyObject *decoded, bool is_valid) {
    if (is_valid) return decoded;
    Py_XDECREF(decoded);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) return NULL;
    PyErr_Clear();
    // Built on Python 3.12, Py_RETURN_NONE takes no reference, and 3.11 needs one.
    return Py_NewRef(Py_None);
}

static PyObject *tfrecord_bounds(PyObject *module, PyObject *arguments) {
    Py_buffer data;
    if (!PyArg_ParseTuple(arguments, "y*", &data)) return NULL;
    Output bounds = {0};
    bool is_valid;
    Py_BEGIN_ALLOW_THREADS
    is_valid = unframe(whole(&data), &bounds);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    return finish(&bounds, 1, is_valid);
}

static PyObject *tfrecord_ends(PyObject *module, PyObject *arguments) {
    Py_buffer data;
    long long offset;
    if (!PyArg_ParseTuple(arguments, "y*L", &data, &offset)) return NULL;
    Output ends = {0};
    bool is_valid = find_ends(whole(&data), offset, &ends);
    PyBuffer_Release(&data);
    return finish(&ends, 1, is_valid);
}

static PyObject *index_numbers(PyObject *module, PyObject *arguments) {
    Py_buffer text;
    if (!PyArg_ParseTuple(arguments, "y*", &text)) return NULL;
    Output numbers = {0};
    bool is_valid = true;
    for (Input in = whole(&text); is_valid && bytes_left(&in);) {
        const uint8_t *first = in.at;
        int64_t number = 0;
        while (bytes_left(&in) && *in.at >= '0' && *in.at <= '9') number = 10 * number + *in.at++ - '0';
        is_valid = in.at > first && in.at - first <= 18 && bytes_left(&in) && (*in.at == ' ' || *in.at == '\n');
        is_valid = is_valid && append_int64(&numbers, number);
        in.at += is_valid;
    }
    PyBuffer_Release(&text);
    return finish(&numbers, 1, is_valid);
}

static PyObject *example_columns(PyObject *module, PyObject *arguments) {
    PyObject *described, *buffers, *result = NULL;
    Py_buffer spans;
    if (!PyArg_ParseTuple(arguments, "O!O!y*", &PyTuple_Type, &described, &PyList_Type, &buffers, &spans)) return NULL;
    Py_ssize_t count = PyTuple_Size(described);
    Key *keys = calloc(count + 1, sizeof(Key));
    Output *outputs = calloc(count + 1, OUTPUTS_PER_KEY * sizeof(Output));
    bool is_valid = (keys && outputs) || PyErr_NoMemory();
    for (Py_ssize_t i = 0; is_valid && i < count; i++) {
        keys[i] = (Key){.successor = i + 1, .out = outputs + i * OUTPUTS_PER_KEY};
        is_valid = PyArg_ParseTuple(PyTuple_GetItem(described, i), "y#i", &keys[i].name, &keys[i].size, &keys[i].list);
    }
    Records records;
    if (is_valid && open_records(&records, buffers, &spans)) {
        Py_BEGIN_ALLOW_THREADS
        is_valid = decode_examples(&records, keys, count);
        Py_END_ALLOW_THREADS
        close_records(&records);
        result = finish(outputs, count * OUTPUTS_PER_KEY, is_valid);
    }
    free(keys);
    free(outputs);
    PyBuffer_Release(&spans);
    return result;
}

static PyObject *example_features(PyObject *module, PyObject *arguments) {
    PyObject *wanted;
    Py_buffer record;
    if (!PyArg_ParseTuple(arguments, "y*O!", &record, &PyFrozenSet_Type, &wanted)) return NULL;
    PyObject *found = PyDict_New();
    bool is_valid = found && add_features(found, whole(&record), wanted);
    PyBuffer_Release(&record);
    return object_or_none(found, is_valid);
}

// This keeps the GIL, since a block takes microseconds and getting the GIL back
// can take milliseconds.
static PyObject *avro_bounds(PyObject *module, PyObject *arguments) {
    PyObject *nodes;
    Py_buffer data;
    long long count;
    if (!PyArg_ParseTuple(arguments, "Sy*L", &nodes, &data, &count)) return NULL;
    Output bounds = {0};
    bool is_valid = split_avro(whole(&data), data.buf, (Node *)PyBytes_AsString(nodes), count, &bounds);
    PyBuffer_Release(&data);
    return finish(&bounds, 1, is_valid);
}

static PyObject *avro_block_bounds(PyObject *module, PyObject *arguments) {
    PyObject *nodes;
    Py_buffer data, blocks;
    if (!PyArg_ParseTuple(arguments, "Sy*y*", &nodes, &data, &blocks)) return NULL;
    const Node *root = (Node *)PyBytes_AsString(nodes);
    Output bounds = {0};
    bool is_valid;
    Py_BEGIN_ALLOW_THREADS
    is_valid = split_avro_blocks(whole(&data), root, blocks.buf, blocks.len / sizeof(Block), &bounds);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    PyBuffer_Release(&blocks);
    return finish(&bounds, 1, is_valid);
}

static PyObject *avro_columns(PyObject *module, PyObject *arguments) {
    PyObject *nodes, *buffers, *result = NULL;
    Py_buffer spans;
    if (!PyArg_ParseTuple(arguments, "SO!y*", &nodes, &PyList_Type, &buffers, &spans)) return NULL;
    const Node *root = (Node *)PyBytes_AsString(nodes);
    Output *outputs = calloc(root->extent, OUTPUTS_PER_NODE * sizeof(Output));
    bool is_valid = outputs || PyErr_NoMemory();
    Records records;
    if (is_valid && open_records(&records, buffers, &spans)) {
        Py_BEGIN_ALLOW_THREADS
        is_valid = decode_avro(&records, root, outputs);
        Py_END_ALLOW_THREADS
        close_records(&records);
        result = finish(outputs, root->extent * OUTPUTS_PER_NODE, is_valid);
    }
    free(outputs);
    PyBuffer_Release(&spans);
    return result;
}

static PyObject *avro_objects(PyObject *module, PyObject *arguments) {
    PyObject *nodes, *names;
    Py_buffer data;
    long long count, start, stop;
    if (!PyArg_ParseTuple(arguments, "SO!y*LLL", &nodes, &PyTuple_Type, &names, &data, &count, &start, &stop)) return NULL;
    const Node *root = (Node *)PyBytes_AsString(nodes);
    Input in = whole(&data);
    PyObject *list = PyList_New(0);
    bool is_valid = list;
    for (long long number = 0; is_valid && number < stop; number++) {
        is_valid = number < start ? skip(&in, root) : add(list, NULL, &in, root, root, names);
    }
    PyBuffer_Release(&data);
    return object_or_none(list, is_valid && (stop < count || !bytes_left(&in)));
}

static PyMethodDef methods[] = {
    {"tfrecord_bounds", tfrecord_bounds, METH_VARARGS, NULL},
    {"tfrecord_ends", tfrecord_ends, METH_VARARGS, NULL},
    {"index_numbers", index_numbers, METH_VARARGS, NULL},
    {"example_columns", example_columns, METH_VARARGS, NULL},
    {"example_features", example_features, METH_VARARGS, NULL},
    {"avro_bounds", avro_bounds, METH_VARARGS, NULL},
    {"avro_block_bounds", avro_block_bounds, METH_VARARGS, NULL},
    {"avro_columns", avro_columns, METH_VARARGS, NULL},
    {"avro_objects", avro_objects, METH_VARARGS, NULL},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_records", NULL, -1, methods};

PyMODINIT_FUNC PyInit__records(void) {
    make_crc_table();
    if (!(owner_type = (PyTypeObject *)PyType_FromSpec(&owner_spec))) return NULL;
    return PyModule_Create(&definition);
}
