// Decodes Avro records into columns or Python objects, or skips them.
//
// A schema is an array of nodes in depth-first order, which formats/avro/native.py makes. It is
// trusted to be shallow, and to have no value of zero bytes except the null of a union.

// These are in the order of `_KINDS` in that file.
enum { NUL, BOOLEAN, LONG, FLOAT, DOUBLE, BYTES, STRING, FIXED, RECORD, ARRAY, MAP, UNION };

typedef struct {
    int32_t kind, is_wanted;
    int32_t size;    // The bytes of a boolean, float, double or fixed.
    int32_t extent;  // The number of nodes in its subtree.
} Node;

// A node's outputs: its values or a union's branches, and the offset after each text or list.
enum { DATA, ENDS, OUTPUTS_PER_NODE };

#define EACH_CHILD(child, node) \
    for (const Node *child = (node) + 1; child < (node) + (node)->extent; child += child->extent)

INLINE bool take_long(Input *in, int64_t *value) {
    uint64_t zigzag;
    if (!take_varint(in, &zigzag)) return false;
    *value = zigzag >> 1 ^ -(zigzag & 1);
    return true;
}

// Takes the bytes of a leaf that is not a long.
INLINE bool take_bytes(Input *in, const Node *node, Input *bytes) {
    int64_t size = node->size;
    return (size || take_long(in, &size)) && take(in, size, bytes);
}

// Takes the number of items in the next part of a list, which is 0 at its end.
INLINE bool take_count(Input *in, int64_t *count) {
    int64_t size;
    if (!take_long(in, count) || (*count < 0 && !take_long(in, &size))) return false;
    if (*count < 0) *count = -*count;
    return (uint64_t)*count <= bytes_left(in);
}

INLINE const Node *take_branch(Input *in, const Node *node, int64_t *number) {
    if (!take_long(in, number)) return NULL;
    int64_t before = *number;
    EACH_CHILD(child, node) {
        if (!before--) return child;
    }
    return NULL;
}

static bool skip_nested(Input *in, const Node *node);

INLINE bool skip(Input *in, const Node *node) {
    int64_t number;
    Input bytes;
    if (node->kind == LONG) return take_long(in, &number);
    if (node->kind >= RECORD) return skip_nested(in, node);
    return node->kind == NUL || take_bytes(in, node, &bytes);
}

static bool skip_nested(Input *in, const Node *node) {
    int64_t count;
    Input bytes;
    if (node->kind == UNION) return (node = take_branch(in, node, &count)) && skip(in, node);
    if (node->kind == RECORD) {
        EACH_CHILD(child, node) {
            if (!skip(in, child)) return false;
        }
        return true;
    }
    const Node *item = node + 1;
    while (take_count(in, &count)) {
        if (!count) return true;
        if (item->size && !take(in, count * item->size, &bytes)) return false;
        while (!item->size && count--) {
            if (!skip(in, item)) return false;
        }
    }
    return false;
}

// Appends the start and stop offsets from `first` of `count` records, which must be all of `in`.
static bool split_avro(Input in, const uint8_t *first, const Node *root, int64_t count, Output *bounds) {
    for (; count > 0; count--) {
        if (!append_int64(bounds, in.at - first) || !skip(&in, root)) return false;
        if (!append_int64(bounds, in.at - first)) return false;
    }
    return !bytes_left(&in);
}

// The C form of `formats.base.Block`.
typedef struct {
    int64_t offset, size, examples, crc32c;
} Block;

// Does the same for consecutive blocks that are not compressed, and checks them.
static bool split_avro_blocks(Input in, const Node *root, const Block *blocks, size_t count, Output *bounds) {
    enum { SYNC_SIZE = 16 };
    const uint8_t *first = in.at;
    for (const Block *block = blocks; block < blocks + count; block++) {
        Input stored, content;
        int64_t records, size;
        if (block->offset - blocks->offset != in.at - first || !take(&in, block->size, &stored)) return false;
        if (~CRC(UINT32_MAX, stored.at, block->size) != block->crc32c) return false;
        if (!take_long(&stored, &records) || !take_long(&stored, &size)) return false;
        if (records != block->examples || !take(&stored, size, &content)) return false;
        if (bytes_left(&stored) != SYNC_SIZE || !split_avro(content, first, root, records, bounds)) return false;
    }
    return true;
}

#define OUTPUTS_OF(child) (out + ((child) - node) * OUTPUTS_PER_NODE)

INLINE int64_t last_end(const Output *out) {
    return ((int64_t *)(out[ENDS].data + out[ENDS].size))[-1];
}

// Fills the place of a value in a branch that a union did not take.
static bool append_placeholder(const Node *node, Output *out) {
    static const int64_t zero = 0;
    if (!node->is_wanted || node->kind == NUL) return true;
    if (node->kind == LONG) return append_int64(&out[DATA], 0);
    if (node->kind <= DOUBLE) return append(&out[DATA], &zero, node->size);
    if (node->kind != RECORD && node->kind != UNION) return append_int64(&out[ENDS], last_end(out));
    EACH_CHILD(child, node) {
        if (!append_placeholder(child, OUTPUTS_OF(child))) return false;
    }
    return node->kind == RECORD || append_int64(&out[DATA], -1);
}

static bool append_nested(Input *in, const Node *node, Output *out);

INLINE bool append_value(Input *in, const Node *node, Output *out) {
    int64_t number;
    Input bytes;
    if (!node->is_wanted || node->kind == NUL) return skip(in, node);
    if (node->kind == LONG) return take_long(in, &number) && append_int64(&out[DATA], number);
    if (node->kind >= RECORD) return append_nested(in, node, out);
    return take_bytes(in, node, &bytes) && append(&out[DATA], bytes.at, bytes_left(&bytes)) &&
           (node->kind <= DOUBLE || append_int64(&out[ENDS], out[DATA].size));
}

static bool append_nested(Input *in, const Node *node, Output *out) {
    int64_t count;
    Input bytes;
    if (node->kind == RECORD) {
        EACH_CHILD(child, node) {
            if (!append_value(in, child, OUTPUTS_OF(child))) return false;
        }
        return true;
    }
    if (node->kind == UNION) {
        const Node *branch = take_branch(in, node, &count);
        if (!branch || !append_value(in, branch, OUTPUTS_OF(branch))) return false;
        EACH_CHILD(child, node) {
            if (child != branch && !append_placeholder(child, OUTPUTS_OF(child))) return false;
        }
        return append_int64(&out[DATA], count);
    }
    const Node *item = node + 1;
    bool is_one_copy = item->size && item->kind <= DOUBLE;
    for (int64_t end = last_end(out); take_count(in, &count);) {
        if (!count) return append_int64(&out[ENDS], end);
        end += count;
        if (is_one_copy) {
            if (!take(in, count * item->size, &bytes)) return false;
            if (!append(&OUTPUTS_OF(item)[DATA], bytes.at, bytes_left(&bytes))) return false;
        }
        while (!is_one_copy && count--) {
            if (!append_value(in, item, OUTPUTS_OF(item))) return false;
        }
    }
    return false;
}

static bool decode_avro(const Records *records, const Node *root, Output *out) {
    for (int32_t number = 0; number < root->extent; number++) {
        if (!append_int64(&out[number * OUTPUTS_PER_NODE + ENDS], 0)) return false;
    }
    for (Py_ssize_t number = 0; number < records->count; number++) {
        Input record;
        if (!next_record(records, number, &record) || !append_value(&record, root, out)) return false;
        if (bytes_left(&record)) return false;
        if (!number) extrapolate(records, out, root->extent * OUTPUTS_PER_NODE);
    }
    return true;
}

// The functions below return NULL for bad data, with or without an exception. `names` is a tuple
// with the field name of each node, and `root` is the first node.

static PyObject *to_object(Input *in, const Node *node, const Node *root, PyObject *names);

static PyObject *leaf_to_object(Input *in, const Node *node) {
    int64_t number;
    float single;
    double real;
    Input bytes;
    if (node->kind == NUL) return Py_NewRef(Py_None);
    if (node->kind == LONG) return take_long(in, &number) ? PyLong_FromLongLong(number) : NULL;
    if (!take_bytes(in, node, &bytes)) return NULL;
    switch (node->kind) {
        case BOOLEAN: return PyBool_FromLong(*bytes.at);
        case FLOAT: return memcpy(&single, bytes.at, 4), PyFloat_FromDouble(single);
        case DOUBLE: return memcpy(&real, bytes.at, 8), PyFloat_FromDouble(real);
        case STRING: return PyUnicode_DecodeUTF8((char *)bytes.at, bytes_left(&bytes), NULL);
        default: return PyBytes_FromStringAndSize((char *)bytes.at, bytes_left(&bytes));
    }
}

// Decodes a value into a dict under `key`, or onto a list if `key` is NULL.
static bool add(PyObject *to, PyObject *key, Input *in, const Node *node, const Node *root, PyObject *names) {
    PyObject *value = to_object(in, node, root, names);
    bool is_added = value && !(key ? PyDict_SetItem(to, key, value) : PyList_Append(to, value));
    Py_XDECREF(value);
    return is_added;
}

static bool fill(PyObject *container, Input *in, const Node *node, const Node *root, PyObject *names) {
    if (node->kind == RECORD) {
        EACH_CHILD(child, node) {
            PyObject *name = PyTuple_GetItem(names, child - root);
            if (!name) return false;
            if (!(child->is_wanted ? add(container, name, in, child, root, names) : skip(in, child))) return false;
        }
        return true;
    }
    for (int64_t count; take_count(in, &count);) {
        if (!count) return true;
        while (count--) {
            // A map's item is a record of a key and a value.
            PyObject *key = NULL;
            if (node->kind == MAP && !(key = leaf_to_object(in, node + 2))) return false;
            bool is_added = add(container, key, in, node + (key ? 3 : 1), root, names);
            Py_XDECREF(key);
            if (!is_added) return false;
        }
    }
    return false;
}

static PyObject *to_object(Input *in, const Node *node, const Node *root, PyObject *names) {
    int64_t number;
    if (node->kind == UNION && !(node = take_branch(in, node, &number))) return NULL;
    if (node->kind < RECORD) return leaf_to_object(in, node);
    PyObject *container = node->kind == ARRAY ? PyList_New(0) : PyDict_New();
    if (container && !fill(container, in, node, root, names)) Py_CLEAR(container);
    return container;
}
