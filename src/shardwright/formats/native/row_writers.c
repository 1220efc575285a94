/* Serializes columns a row at a time, without the GIL. formats/row_writers.py describes a Node.
 *
 * Each writer gives exactly the bytes of a slower encoder in Python, and tests compare the two.
 * The nodes come from valid Arrow arrays, so their offsets are not checked again here.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#include "blake2b.h"
#include "crc32c.h"
#include "xxh3.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Numbers are copied as they are, so they must be little-endian."
#endif

typedef uint8_t *Out;
enum { BOOL, INT, UINT, FLOAT, DOUBLE, BYTES, LIST, RECORD, TUPLE };
enum { NAME, NULLS, OFFSETS, VALUES, BUFFERS };

typedef struct Node {
    int kind;
    Py_buffer buffers[BUFFERS];
    struct Node *children;
    Py_ssize_t count;
    int64_t packed_size, short_size; /* Of the current row. Only write_example uses them. */
    int64_t rows;                    /* Of the root. */
    uint64_t digests[LANES];         /* Of the current rows. Only write_split_hash uses them. */
} Node;

#define AT(node, buffer, type, row) (((const type *)(node)->buffers[buffer].buf)[row])
#define OFFSET(node, row) AT(node, OFFSETS, int64_t, row)
#define IS_NULL(node, row) ((node)->buffers[NULLS].buf && AT(node, NULLS, uint8_t, row))
#define EACH_CHILD(node) \
    for (Node *child = (node)->children; child < (node)->children + (node)->count; child++)

/* Most values are short, and calling memcpy would cost more than the copy. */
static inline Out put(Out out, const void *data, size_t size) {
    const uint8_t *in = data;
    if (size > 16 || size < 2) return (Out)memcpy(out, in, size) + size;
    if (size >= 8)
        memcpy(out, in, 8), memcpy(out + size - 8, in + size - 8, 8);
    else if (size >= 4)
        memcpy(out, in, 4), memcpy(out + size - 4, in + size - 4, 4);
    else
        memcpy(out, in, 2), memcpy(out + size - 2, in + size - 2, 2);
    return out + size;
}

static inline Out put_byte(Out out, int byte) {
    *out = byte;
    return out + 1;
}

static inline Out put_varint(Out out, uint64_t value) {
    for (; __builtin_expect(value > 127, 0); value >>= 7) *out++ = value | 128;
    return put_byte(out, value);
}

static inline int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }
static inline int64_t varint_size(uint64_t value) {
    return __builtin_expect(value < 128, 1) ? 1 : (bit_length(value) * 9 + 64) >> 6;
}

static inline int64_t length(const Node *node, int64_t row) {
    return OFFSET(node, row + 1) - OFFSET(node, row);
}

static inline Out put_bytes(Out out, const Node *node, int64_t row) {
    return put(out, &AT(node, VALUES, uint8_t, OFFSET(node, row)), length(node, row));
}

/* Avro's binary encoding. A nullable value is a union of null and its type. */

static inline Out put_long(Out out, int64_t value) {
    return put_varint(out, (uint64_t)value << 1 ^ (uint64_t)(value >> 63));
}

static Out write_avro(Out out, Node *node, int64_t row) {
    if (IS_NULL(node, row)) return put_long(out, 0);
    if (node->buffers[NULLS].buf) out = put_long(out, 1);
    switch (node->kind) {
    case BOOL: return put_byte(out, AT(node, VALUES, uint8_t, row));
    case INT: return put_long(out, AT(node, VALUES, int64_t, row));
    case FLOAT: return put(out, &AT(node, VALUES, float, row), 4);
    case DOUBLE: return put(out, &AT(node, VALUES, double, row), 8);
    case BYTES: return put_bytes(put_long(out, length(node, row)), node, row);
    case UINT: { /* It is a decimal: big-endian bytes, with room for a sign. */
        uint64_t value = AT(node, VALUES, uint64_t, row);
        int size = bit_length(value) / 8 + 1;
        out = put_long(out, size);
        while (size--) *out++ = size < 8 ? value >> 8 * size : 0;
        return out;
    }
    case LIST: {
        Node *item = node->children;
        int64_t at = OFFSET(node, row), stop = OFFSET(node, row + 1);
        if (at < stop) out = put_long(out, stop - at);
        if (item->kind == FLOAT && !item->buffers[NULLS].buf)
            out = put(out, &AT(item, VALUES, float, at), 4 * (stop - at));
        else
            while (at < stop) out = write_avro(out, item, at++);
        return put_long(out, 0);
    }
    default:
        EACH_CHILD(node) out = write_avro(out, child, row);
        return out;
    }
}

/* Version 2 of Python's marshal format, which is what a row's fingerprint hashes. */

static inline Out put_tagged(Out out, int tag, int32_t number) {
    return put(put_byte(out, tag), &number, 4);
}

static inline Out put_double(Out out, double value) { return put(put_byte(out, 'g'), &value, 8); }

static inline Out put_integer(Out out, uint64_t magnitude, int sign) {
    if (magnitude <= (uint64_t)INT32_MAX + (sign < 0))
        return put_tagged(out, 'i', sign * (int64_t)magnitude);
    out = put_tagged(out, 'l', sign * ((bit_length(magnitude) + 14) / 15));
    for (; magnitude; magnitude >>= 15) out = put(out, &(uint16_t){magnitude & 0x7FFF}, 2);
    return out;
}

static Out write_marshal(Out out, Node *node, int64_t row) {
    if (IS_NULL(node, row)) return put_byte(out, 'N');
    switch (node->kind) {
    case BOOL: return put_byte(out, AT(node, VALUES, uint8_t, row) ? 'T' : 'F');
    case UINT: return put_integer(out, AT(node, VALUES, uint64_t, row), 1);
    case INT: {
        int64_t value = AT(node, VALUES, int64_t, row);
        return value < 0 ? put_integer(out, -(uint64_t)value, -1) : put_integer(out, value, 1);
    }
    case FLOAT: return put_double(out, AT(node, VALUES, float, row));
    case DOUBLE: return put_double(out, AT(node, VALUES, double, row));
    case BYTES: return put_bytes(put_tagged(out, 'u', length(node, row)), node, row);
    case LIST: {
        Node *item = node->children;
        int64_t at = OFFSET(node, row), stop = OFFSET(node, row + 1);
        out = put_tagged(out, '[', stop - at);
        if (item->kind == FLOAT && !item->buffers[NULLS].buf)
            for (const float *values = item->buffers[VALUES].buf; at < stop; at++)
                out = put_double(out, values[at]);
        while (at < stop) out = write_marshal(out, item, at++);
        return out;
    }
    case TUPLE:
        out = put_tagged(out, '(', node->count);
        EACH_CHILD(node) out = write_marshal(out, child, row);
        return out;
    default:
        out = put_byte(out, '{');
        EACH_CHILD(node) {
            Py_buffer *name = &child->buffers[NAME];
            out = put(put_tagged(out, 'u', name->len), name->buf, name->len);
            out = write_marshal(out, child, row);
        }
        return put_byte(out, '0');
    }
}

/* The hash takes the place of what it hashes, so every row reuses memory that is in the cache. */
static Out write_fingerprint(Out out, Node *node, int64_t row) {
    uint64_t hash = xxh3(out, write_marshal(out, node, row) - out);
    return put(out, &(uint64_t){__builtin_bswap64(hash)}, 8);
}

/* The hash and the checksum of each value of a BYTES node. */

static Out write_hash(Out out, Node *node, int64_t row) {
    const uint64_t of_nothing = 0x2D06800538D394C2u;
    int64_t size = length(node, row);
    uint64_t hash = size ? xxh3(&AT(node, VALUES, uint8_t, OFFSET(node, row)), size) : of_nothing;
    return put(out, &hash, 8);
}

static Out write_checksum(Out out, Node *node, int64_t row) {
    uint32_t crc = ~CRC(UINT32_MAX, &AT(node, VALUES, uint8_t, OFFSET(node, row)), length(node, row));
    return put(out, &(uint64_t){crc}, 8);
}

/* The hash of the name and the value of each BYTES child in turn. The node's name is the salt. */
static Out write_split_hash(Out out, Node *node, int64_t row) {
    if (row % LANES == 0) {
        Out bounds[LANES + 1] = {out}, end = out;
        for (int lane = 0; lane < LANES; bounds[++lane] = end)
            if (row + lane < node->rows) EACH_CHILD(node) {
                Py_buffer *name = &child->buffers[NAME];
                end = put_bytes(put(end, name->buf, name->len), child, row + lane);
            }
        blake2b(bounds, node->buffers[NAME].buf, node->digests);
    }
    return put(out, &(uint64_t){__builtin_bswap64(node->digests[row % LANES])}, 8);
}

/* The number of characters in the UTF-8 of a BYTES node. */
static Out write_characters(Out out, Node *node, int64_t row) {
    const int8_t *text = &AT(node, VALUES, int8_t, OFFSET(node, row));
    int64_t size = length(node, row), total = 0;
    for (int64_t at = 0; at < size;) {
        uint8_t count = 0; /* It lets the compiler use the narrowest lanes of a vector. */
        for (int64_t stop = at + 240 < size ? at + 240 : size; at < stop; at++) count += text[at] >= -64;
        total += count;
    }
    return put(out, &total, 8);
}

/* A tf.train.Example. Each child of the node is a feature: a leaf, or a list of leaves. */

static inline int64_t delimited_size(int64_t size) { return 1 + varint_size(size) + size; }
static inline Out put_head(Out out, int field, int64_t size) {
    return put_varint(put_byte(out, field << 3 | 2), size);
}

typedef struct {
    const Node *leaf;
    int64_t start, stop;
} Values;

static inline Values values_of(const Node *feature, int64_t row) {
    if (feature->kind != LIST) return (Values){feature, row, row + 1};
    return (Values){feature->children, OFFSET(feature, row), OFFSET(feature, row + 1)};
}

static inline int64_t packed_size(Values v) {
    int64_t size = 0;
    switch (v.leaf->kind) {
    case BOOL: return v.stop - v.start;
    case FLOAT: return 4 * (v.stop - v.start);
    case DOUBLE: return delimited_size(8) * (v.stop - v.start);
    case BYTES:
        while (v.start < v.stop) size += delimited_size(length(v.leaf, v.start++));
        return size;
    default:
        while (v.start < v.stop) size += varint_size(AT(v.leaf, VALUES, uint64_t, v.start++));
        return size;
    }
}

static inline Out put_values(Out out, Values v) {
    const Node *leaf = v.leaf;
    if (leaf->kind == FLOAT)
        return put(out, &AT(leaf, VALUES, float, v.start), 4 * (v.stop - v.start));
    for (int64_t at = v.start; at < v.stop; at++) switch (leaf->kind) {
        case BOOL: out = put_byte(out, AT(leaf, VALUES, uint8_t, at)); break;
        case DOUBLE: out = put(put_head(out, 1, 8), &AT(leaf, VALUES, double, at), 8); break;
        case BYTES: out = put_bytes(put_head(out, 1, length(leaf, at)), leaf, at); break;
        default: out = put_varint(out, AT(leaf, VALUES, uint64_t, at));
        }
    return out;
}

/* Returns the field of Feature that holds such values: bytes_list, float_list or int64_list. */
static inline int list_field(const Node *leaf) {
    return leaf->kind == DOUBLE || leaf->kind == BYTES ? 1 : leaf->kind == FLOAT ? 2 : 3;
}

static inline int64_t list_size(const Node *leaf, int64_t packed) {
    return packed && list_field(leaf) != 1 ? delimited_size(packed) : packed;
}

static inline int64_t entry_size(const Node *feature, int64_t list) {
    return delimited_size(feature->buffers[NAME].len) + delimited_size(delimited_size(list));
}

/* Most features are one short value, so each size in their entry takes one byte. */
enum { SHORT_ENTRY = 96 };

/* Returns the size of the value with its own tag and size, or 0 unless the entry is short. */
static inline int64_t short_list_size(const Node *feature, int64_t row) {
    int64_t size;
    switch (feature->kind) {
    case LIST: return 0;
    case BOOL: size = 1; break;
    case FLOAT: size = 4; break;
    case DOUBLE: size = 8; break;
    case BYTES: size = length(feature, row); break;
    default: size = varint_size(AT(feature, VALUES, uint64_t, row));
    }
    return size + feature->buffers[NAME].len <= SHORT_ENTRY ? 2 + size : 0;
}

static inline Out put_short_entry(Out out, const Node *feature, int64_t row) {
    uint64_t key = feature->buffers[NAME].len, list = feature->short_size;
    uint64_t field = list_field(feature) << 3 | 2;
    uint32_t before = 0x0A | (key + list + 6) << 8 | 0x0A << 16 | key << 24;
    uint64_t after = 0x12 | (list + 2) << 8 | field << 16 | list << 24 | 0x0AULL << 32 | (list - 2) << 40;
    out = put(put(put(out, &before, 4), feature->buffers[NAME].buf, key), &after, 8) - 2;
    switch (feature->kind) {
    case BOOL: return put_byte(out, AT(feature, VALUES, uint8_t, row));
    case FLOAT: return put(out, &AT(feature, VALUES, float, row), 4);
    case DOUBLE: return put(out, &AT(feature, VALUES, double, row), 8);
    case BYTES: return put_bytes(out, feature, row);
    default: return put_varint(out, AT(feature, VALUES, uint64_t, row));
    }
}

static Out write_example(Out out, Node *node, int64_t row) {
    int64_t size = 0;
    EACH_CHILD(node) {
        if ((child->short_size = short_list_size(child, row))) {
            size += 8 + child->buffers[NAME].len + child->short_size;
            continue;
        }
        Values values = values_of(child, row);
        child->packed_size = packed_size(values);
        size += delimited_size(entry_size(child, list_size(values.leaf, child->packed_size)));
    }
    out = put_head(out, 1, size);
    EACH_CHILD(node) {
        if (child->short_size) {
            out = put_short_entry(out, child, row);
            continue;
        }
        Values values = values_of(child, row);
        Py_buffer *key = &child->buffers[NAME];
        int64_t packed = child->packed_size, list = list_size(values.leaf, packed);
        out = put(put_head(put_head(out, 1, entry_size(child, list)), 1, key->len), key->buf, key->len);
        out = put_head(put_head(out, 2, delimited_size(list)), list_field(values.leaf), list);
        out = put_values(list > packed ? put_head(out, 1, packed) : out, values);
    }
    return out;
}

/* TFRecord's framing of each value of a BYTES node. */

static inline Out put_checked(Out out, const void *data, int64_t size) {
    return put(put(out, data, size), &(uint32_t){masked_crc(data, size)}, 4);
}

static Out write_frame(Out out, Node *node, int64_t row) {
    int64_t size = length(node, row);
    out = put_checked(out, &size, 8);
    return put_checked(out, &AT(node, VALUES, uint8_t, OFFSET(node, row)), size);
}

/* A line of an index: the number of each child, which is never negative. */

static inline Out put_decimal(Out out, uint64_t value) {
    Out end = out + 1;
    for (uint64_t limit = 10; value >= limit; limit *= 10) end++;
    for (Out at = end; at > out; value /= 10) *--at = '0' + value % 10;
    return end;
}

static Out write_index(Out out, Node *node, int64_t row) {
    EACH_CHILD(node) out = put_byte(put_decimal(out, AT(child, VALUES, uint64_t, row)), ' ');
    return put_byte(out - 1, '\n');
}

/* The interface to Python. */

static void release(Node *node) {
    for (int n = 0; n < BUFFERS; n++) PyBuffer_Release(&node->buffers[n]);
    EACH_CHILD(node) release(child);
    PyMem_Free(node->children);
}

static int parse(PyObject *given, Node *node) {
    Py_buffer *b = node->buffers;
    PyObject *children;
    if (!PyArg_ParseTuple(given, "iz*z*z*z*O!", &node->kind, b + NAME, b + NULLS, b + OFFSETS,
                          b + VALUES, &PyTuple_Type, &children))
        return 0;
    if (!(node->children = PyMem_Calloc(PyTuple_Size(children), sizeof(Node))))
        return PyErr_NoMemory(), 0;
    node->count = PyTuple_Size(children);
    EACH_CHILD(node) if (!parse(PyTuple_GetItem(children, child - node->children), child)) return 0;
    return 1;
}

/* No writer needs more than this for the rows from `start` to `stop`. */
static int64_t max_size(const Node *node, int64_t start, int64_t stop) {
    int64_t size = (stop - start) * (node->kind == FLOAT ? 10 : 21);
    if (node->buffers[NAME].buf) size += (stop - start) * (40 + node->buffers[NAME].len);
    if (node->buffers[OFFSETS].buf) start = OFFSET(node, start), stop = OFFSET(node, stop);
    if (node->kind == BYTES) size += stop - start;
    EACH_CHILD(node) size += max_size(child, start, stop);
    return size;
}

/* Takes a node, its number of rows, and an allocator. Returns the offsets and the data. */
static PyObject *write_rows(PyObject *arguments, Out (*write)(Out, Node *, int64_t)) {
    PyObject *given, *allocate, *offsets = NULL, *data = NULL, *result = NULL;
    Py_ssize_t rows;
    Py_buffer ends = {0}, out = {0};
    Node root = {0};
    if (PyArg_ParseTuple(arguments, "OnO", &given, &rows, &allocate) && parse(given, &root) &&
        (offsets = PyObject_CallFunction(allocate, "n", 8 * (rows + 1))) &&
        (data = PyObject_CallFunction(allocate, "L", (long long)max_size(&root, 0, rows))) &&
        !PyObject_GetBuffer(offsets, &ends, PyBUF_WRITABLE) &&
        !PyObject_GetBuffer(data, &out, PyBUF_WRITABLE)) {
        Py_BEGIN_ALLOW_THREADS
        int64_t *end = ends.buf;
        Out start = out.buf;
        end[0] = 0;
        root.rows = rows;
        for (int64_t row = 0; row < rows; row++)
            end[row + 1] = write(start + end[row], &root, row) - start;
        Py_END_ALLOW_THREADS
        result = PyTuple_Pack(2, offsets, data);
    }
    release(&root);
    PyBuffer_Release(&ends);
    PyBuffer_Release(&out);
    Py_XDECREF(offsets);
    Py_XDECREF(data);
    return result;
}

static PyObject *avro(PyObject *module, PyObject *given) { return write_rows(given, write_avro); }
static PyObject *fingerprint(PyObject *module, PyObject *given) { return write_rows(given, write_fingerprint); }
static PyObject *characters(PyObject *module, PyObject *given) { return write_rows(given, write_characters); }
static PyObject *hash(PyObject *module, PyObject *given) { return write_rows(given, write_hash); }
static PyObject *checksum(PyObject *module, PyObject *given) { return write_rows(given, write_checksum); }
static PyObject *split_hash(PyObject *module, PyObject *given) { return write_rows(given, write_split_hash); }
static PyObject *example(PyObject *module, PyObject *given) { return write_rows(given, write_example); }
static PyObject *frame(PyObject *module, PyObject *given) { return write_rows(given, write_frame); }
static PyObject *lines(PyObject *module, PyObject *given) { return write_rows(given, write_index); }

static PyMethodDef methods[] = {
    {"avro", avro, METH_VARARGS, NULL},
    {"fingerprint", fingerprint, METH_VARARGS, NULL},
    {"characters", characters, METH_VARARGS, NULL},
    {"hash", hash, METH_VARARGS, NULL},
    {"checksum", checksum, METH_VARARGS, NULL},
    {"split_hash", split_hash, METH_VARARGS, NULL},
    {"example", example, METH_VARARGS, NULL},
    {"frame", frame, METH_VARARGS, NULL},
    {"index", lines, METH_VARARGS, NULL},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_row_writers", NULL, -1, methods};

PyMODINIT_FUNC PyInit__row_writers(void) {
    make_crc_table();
    return PyModule_Create(&definition);
}
