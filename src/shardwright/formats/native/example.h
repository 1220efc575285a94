// Decodes tf.train.Example records into columns.

// The first three are the numbers of the lists in a Feature.
enum { BYTES_LIST = 1, FLOAT_LIST, INT64_LIST, UNWANTED };
// A key's outputs: a byte for each record that says whether it has the key, the count of values
// after each record, the values, and the offset after each value of a bytes list.
enum { PRESENT, ROW_ENDS, VALUES, VALUE_ENDS, OUTPUTS_PER_KEY };
enum { VARINT = 0, DELIMITED = 2, FIXED32 = 5 };

typedef struct {
    const char *name;
    Py_ssize_t size;
    int list;
    Py_ssize_t successor;    // The key that followed it last time, which is tried first.
    Py_ssize_t last_record;  // It counts from 1.
    int64_t values;
    Output *out;
} Key;

INLINE bool take_tag(Input *in, int field, int wire_type) {
    if (!bytes_left(in) || *in->at != (field << 3 | wire_type)) return false;
    in->at++;
    return true;
}

INLINE bool take_field(Input *in, int field, Input *content) {
    uint64_t size;
    return take_tag(in, field, DELIMITED) && take_varint(in, &size) && take(in, size, content);
}

INLINE bool append_varint(Input *in, Key *key) {
    uint64_t value;
    key->values++;
    return take_varint(in, &value) && append_int64(&key->out[VALUES], value);
}

// Decodes one field of a list, which holds one value or a packed run of numbers.
INLINE bool append_entry(Input *list, Key *key) {
    Input part;
    if (key->list == INT64_LIST && take_tag(list, 1, VARINT)) return append_varint(list, key);
    bool is_one_float = key->list == FLOAT_LIST && take_tag(list, 1, FIXED32);
    if (!(is_one_float ? take(list, 4, &part) : take_field(list, 1, &part))) return false;
    if (key->list == INT64_LIST) {
        while (bytes_left(&part)) {
            if (!append_varint(&part, key)) return false;
        }
        return true;
    }
    if (!append(&key->out[VALUES], part.at, bytes_left(&part))) return false;
    if (key->list == FLOAT_LIST) {
        key->values += bytes_left(&part) / 4;
        return bytes_left(&part) % 4 == 0;
    }
    key->values++;
    return append_int64(&key->out[VALUE_ENDS], key->out[VALUES].size);
}

INLINE bool append_feature(Input feature, Key *key) {
    Input list;
    if (!bytes_left(&feature)) return true;  // An unset feature has no values.
    if (!take_field(&feature, key->list, &list) || bytes_left(&feature)) return false;
    while (bytes_left(&list)) {
        if (!append_entry(&list, key)) return false;
    }
    return true;
}

// Most names are so short that a call of memcmp would take longer than this.
INLINE bool has_name(const Key *key, Input name) {
    if ((uint64_t)key->size != bytes_left(&name)) return false;
    if (key->size > 16) return !memcmp(key->name, name.at, key->size);
    for (const char *at = key->name; name.at < name.end;) {
        if ((uint8_t)*at++ != *name.at++) return false;
    }
    return true;
}

INLINE Key *find_key(Key *keys, Py_ssize_t count, Py_ssize_t *guess, Input name) {
    for (Py_ssize_t tried = 0, at = *guess; tried < count; tried++, at++) {
        if (at >= count) at = 0;
        if (has_name(&keys[at], name)) {
            *guess = at;
            return &keys[at];
        }
    }
    return NULL;
}

// It fails on a key that is not in `keys` or that occurs twice.
static bool decode_examples(const Records *records, Key *keys, Py_ssize_t count) {
    for (Key *key = keys; key < keys + count; key++) {
        if (!append_int64(&key->out[ROW_ENDS], 0) || !append_int64(&key->out[VALUE_ENDS], 0)) return false;
    }
    Py_ssize_t first = 0;
    for (Py_ssize_t number = 1; number <= records->count; number++) {
        Input record, features, entry, name, feature;
        if (!next_record(records, number - 1, &record)) return false;
        if (!take_field(&record, 1, &features) || bytes_left(&record)) return false;
        for (Py_ssize_t *guess = &first; bytes_left(&features);) {
            if (!take_field(&features, 1, &entry) || !take_field(&entry, 1, &name)) return false;
            if (!take_field(&entry, 2, &feature) || bytes_left(&entry)) return false;
            Key *key = find_key(keys, count, guess, name);
            if (!key || key->last_record == number) return false;
            key->last_record = number;
            guess = &key->successor;
            if (key->list != UNWANTED && !append_feature(feature, key)) return false;
        }
        for (Key *key = keys; key < keys + count; key++) {
            if (key->list == UNWANTED) continue;
            uint8_t is_present = key->last_record == number;
            if (!append(&key->out[PRESENT], &is_present, 1)) return false;
            if (!append_int64(&key->out[ROW_ENDS], key->values)) return false;
        }
        if (number == 1 && count) extrapolate(records, keys->out, count * OUTPUTS_PER_KEY);
    }
    return true;
}

// The functions below make Python objects of one record. They fail with or without an exception.

static bool add_value(PyObject *values, PyObject *value) {
    bool is_added = value && !PyList_Append(values, value);
    Py_XDECREF(value);
    return is_added;
}

static bool add_values(PyObject *values, Input feature) {
    if (!bytes_left(&feature)) return true;
    int kind = *feature.at >> 3;
    Input list, part, bytes;
    if (kind < BYTES_LIST || kind > INT64_LIST) return false;
    if (!take_field(&feature, kind, &list) || bytes_left(&feature)) return false;
    while (bytes_left(&list)) {
        if (!take_field(&list, 1, &part)) return false;
        if (kind == BYTES_LIST && !add_value(values, PyBytes_FromStringAndSize((char *)part.at, bytes_left(&part)))) return false;
        for (uint64_t number; kind == INT64_LIST && bytes_left(&part);) {
            if (!take_varint(&part, &number) || !add_value(values, PyLong_FromLongLong(number))) return false;
        }
        for (float number; kind == FLOAT_LIST && bytes_left(&part);) {
            if (!take(&part, 4, &bytes)) return false;
            memcpy(&number, bytes.at, 4);
            if (!add_value(values, PyFloat_FromDouble(number))) return false;
        }
    }
    return true;
}

// Adds the list of each key's values to a dict. That of a key which is not `wanted` stays empty.
static bool add_features(PyObject *found, Input record, PyObject *wanted) {
    Input features, entry, name, feature;
    if (!take_field(&record, 1, &features) || bytes_left(&record)) return false;
    while (bytes_left(&features)) {
        if (!take_field(&features, 1, &entry) || !take_field(&entry, 1, &name)) return false;
        if (!take_field(&entry, 2, &feature) || bytes_left(&entry)) return false;
        PyObject *key = PyUnicode_DecodeUTF8((char *)name.at, bytes_left(&name), NULL);
        PyObject *values = key ? PyList_New(0) : NULL;
        int is_wanted = values ? PySet_Contains(wanted, key) : -1;
        bool is_added = is_wanted >= 0 && (!is_wanted || add_values(values, feature)) && !PyDict_SetItem(found, key, values);
        Py_XDECREF(key);
        Py_XDECREF(values);
        if (!is_added) return false;
    }
    return true;
}
