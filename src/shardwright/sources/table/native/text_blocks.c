/* Counts the characters and lines of a block of text, for text_file.py. See the headers too. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "json_lines.h"

#include "csv_cells.h"

/* A count of one byte lets the compiler use the narrowest lanes of a vector. */
#define COUNT(size, test)                                                  \
    Py_ssize_t total = 0;                                                  \
    for (Py_ssize_t start = 0; start < (size); start += 240) {             \
        uint8_t count = 0;                                                 \
        Py_ssize_t stop = start + 240 < (size) ? start + 240 : (size);     \
        for (Py_ssize_t n = start; n < stop; n++) count += (test);         \
        total += count;                                                    \
    }                                                                      \
    return total

static Py_ssize_t count_characters(At at, Py_ssize_t size) { COUNT(size, (int8_t)at[n] >= -64); }

/* The last byte ends a line, whatever it is. */
static Py_ssize_t count_inner_line_ends(At at, Py_ssize_t size) {
    COUNT(size - 1, (at[n] == '\n') | ((at[n] == '\r') & (at[n + 1] != '\n')));
}

/* The interface to Python. json_fit.py describes a Column. */

static void release(Column *column) {
    for (int n = 0; n < BUFFERS; n++) PyBuffer_Release(column->buffers + n);
    EACH_CHILD(column) release(child);
    PyMem_Free(column->children);
}

static bool parse(PyObject *given, Column *column) {
    PyObject *children;
    if (!PyArg_ParseTuple(given, "y#ippO!", &column->name, &column->name_size, &column->kind,
                          &column->is_nullable, &column->is_large, &PyTuple_Type, &children))
        return false;
    if (!(column->children = PyMem_Calloc(PyTuple_Size(children), sizeof(Column))))
        return PyErr_NoMemory(), false;
    column->count = PyTuple_Size(children);
    EACH_CHILD(column) {
        if (!parse(PyTuple_GetItem(children, child - column->children), child)) return false;
        column->required += !child->is_nullable;
    }
    return true;
}

/* Gives each column buffers of the sizes that a first pass found, and lists them in preorder. */
static bool add_buffers(Column *column, PyObject *allocate, PyObject *list) {
    Py_ssize_t sizes[BUFFERS] = {column->length / 8 + 1, 8 * (column->length + 1), column->size + 16};
    PyObject *made[BUFFERS] = {NULL};
    bool is_made = true;
    for (int n = 0; n < BUFFERS && is_made; n++)
        is_made = (made[n] = PyObject_CallFunction(allocate, "n", sizes[n])) &&
                  !PyObject_GetBuffer(made[n], column->buffers + n, PyBUF_WRITABLE);
    PyObject *entry = is_made ? Py_BuildValue("nOOO", column->length, made[0], made[1], made[2]) : NULL;
    is_made = entry && !PyList_Append(list, entry);
    Py_XDECREF(entry);
    for (int n = 0; n < BUFFERS; n++) Py_XDECREF(made[n]);
    if (!is_made) return false;
    memset(column->buffers[VALID].buf, 0, sizes[VALID]);
    *(int64_t *)column->buffers[OFFSETS].buf = column->length = column->size = 0;
    column->last_object = NULL;
    EACH_CHILD(column) if (!add_buffers(child, allocate, list)) return false;
    return true;
}

static bool read_block(PyObject *data, Column *row, int64_t max_missing) {
    At start = (At)PyBytes_AsString(data);
    Block block = {start + PyBytes_Size(data), row, max_missing};
    bool fits;
    Py_BEGIN_ALLOW_THREADS
    fits = read_lines(start, &block, row);
    Py_END_ALLOW_THREADS
    return fits;
}

static PyObject *count_objects(PyObject *module, PyObject *arguments) {
    PyObject *data, *given, *result = NULL;
    long long max_missing;
    Column row = {0};
    if (PyArg_ParseTuple(arguments, "SOL", &data, &given, &max_missing) && parse(given, &row))
        result = PyLong_FromSsize_t(read_block(data, &row, max_missing) ? row.length : 0);
    release(&row);
    return result;
}

static PyObject *split_objects(PyObject *module, PyObject *arguments) {
    PyObject *data, *given, *allocate, *list = NULL;
    long long max_missing;
    Column row = {0};
    if (PyArg_ParseTuple(arguments, "SOLO", &data, &given, &max_missing, &allocate) &&
        parse(given, &row) && (list = PyList_New(0)) && read_block(data, &row, max_missing)) {
        if (add_buffers(&row, allocate, list)) read_block(data, &row, max_missing);
        else Py_CLEAR(list);
    }
    release(&row);
    return list;
}

/* Returns the number of rows, and the buffers that copy_cells has filled. */
static PyObject *split_cells(PyObject *module, PyObject *arguments) {
    PyObject *data, *allocate, *offsets = NULL, *texts = NULL, *result = NULL;
    Py_buffer ends = {0}, out = {0};
    Py_ssize_t quote_size, rows;
    const char *quote;
    Csv csv;
    if (!PyArg_ParseTuple(arguments, "Scy#nnO", &data, &csv.delimiter, &quote, &quote_size,
                          &csv.width, &csv.max_rows, &allocate))
        return NULL;
    Py_ssize_t size = PyBytes_Size(data);
    csv.start = (At)PyBytes_AsString(data), csv.end = csv.start + size;
    csv.quote = *quote, csv.has_quotes = quote_size > 0;
    /* The offsets are followed by room for the cells. */
    Py_ssize_t count = csv.width * (csv.max_rows + 1);
    if ((offsets = PyObject_CallFunction(allocate, "n", count * (4 + sizeof(Cell)))) &&
        (texts = PyObject_CallFunction(allocate, "n", size + 32)) &&
        !PyObject_GetBuffer(offsets, &ends, PyBUF_WRITABLE) &&
        !PyObject_GetBuffer(texts, &out, PyBUF_WRITABLE)) {
        Py_BEGIN_ALLOW_THREADS
        Cell *cells = (Cell *)((int32_t *)ends.buf + count);
        rows = size < INT32_MAX ? find_cells(csv, cells) : 0;
        copy_cells(csv, cells, rows, ends.buf, out.buf);
        Py_END_ALLOW_THREADS
        result = Py_BuildValue("nOO", rows, offsets, texts);
    }
    PyBuffer_Release(&ends);
    PyBuffer_Release(&out);
    Py_XDECREF(offsets);
    Py_XDECREF(texts);
    return result;
}

/* These keep the GIL: they take less time for a block than getting it back could. */
static PyObject *count_in(PyObject *data, Py_ssize_t (*count)(At, Py_ssize_t)) {
    Py_buffer view;
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)) return NULL;
    Py_ssize_t found = count(view.buf, view.len);
    PyBuffer_Release(&view);
    return PyLong_FromSsize_t(found);
}

static PyObject *has_paired_quotes(PyObject *module, PyObject *arguments) {
    PyObject *data;
    Csv csv;
    if (!PyArg_ParseTuple(arguments, "Scc", &data, &csv.delimiter, &csv.quote)) return NULL;
    csv.start = (At)PyBytes_AsString(data), csv.end = csv.start + PyBytes_Size(data);
    return PyBool_FromLong(has_whole_cells(&csv));
}

static PyObject *characters(PyObject *module, PyObject *data) { return count_in(data, count_characters); }
static PyObject *inner_line_ends(PyObject *module, PyObject *data) { return count_in(data, count_inner_line_ends); }

static PyMethodDef methods[] = {
    {"count_objects", count_objects, METH_VARARGS, NULL},
    {"split_objects", split_objects, METH_VARARGS, NULL},
    {"split_cells", split_cells, METH_VARARGS, NULL},
    {"has_paired_quotes", has_paired_quotes, METH_VARARGS, NULL},
    {"characters", characters, METH_O, NULL},
    {"inner_line_ends", inner_line_ends, METH_O, NULL},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_text_blocks", NULL, -1, methods};

PyMODINIT_FUNC PyInit__text_blocks(void) { return PyModule_Create(&definition); }
