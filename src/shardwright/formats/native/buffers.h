// Bounded input, growing output, and their conversion from and to Python objects.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Stored numbers are copied as they are, which needs a little-endian processor."
#endif

#define INLINE static inline __attribute__((always_inline))

typedef struct {
    const uint8_t *at, *end;
} Input;

INLINE uint64_t bytes_left(const Input *in) { return in->end - in->at; }

// Moves the next `size` bytes of `in` to `part`.
INLINE bool take(Input *in, uint64_t size, Input *part) {
    if (size > bytes_left(in)) return false;
    *part = (Input){in->at, in->at + size};
    in->at += size;
    return true;
}

INLINE bool take_varint(Input *in, uint64_t *value) {
    if (__builtin_expect(in->at < in->end && *in->at < 0x80, true)) {
        *value = *in->at++;
        return true;
    }
    uint64_t sum = 0;
    for (int shift = 0; shift < 64 && in->at < in->end; shift += 7) {
        uint8_t byte = *in->at++;
        sum |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) {
            *value = sum;
            return shift < 63 || byte < 2;
        }
    }
    return false;
}

typedef struct {
    uint8_t *data;
    size_t size, capacity;
} Output;

// malloc can return a large block to the system at once, as it does after TensorFlow has run a
// generator. Faulting in new pages then takes longer than decoding, so a few blocks are kept for
// reuse. A spare block starts with its capacity.
enum { SPARES = 8, MIN_SPARE = 128 << 10, MAX_SPARE = 8 << 20 };
static size_t *spares[SPARES];

// The caller holds the GIL.
static void release(Output *out) {
    static unsigned turn;
    size_t *block = (size_t *)out->data;
    if (out->capacity >= MIN_SPARE && out->capacity <= MAX_SPARE) {
        *block = out->capacity;
        unsigned slot = turn++ % SPARES;
        for (unsigned i = 0; i < SPARES; i++) slot = __atomic_load_n(&spares[i], __ATOMIC_RELAXED) ? slot : i;
        block = __atomic_exchange_n(&spares[slot], block, __ATOMIC_ACQ_REL);
    }
    free(block);
}

static bool reserve(Output *out, size_t capacity) {
    if (capacity <= out->capacity) return true;
    for (int slot = 0; capacity >= MIN_SPARE && slot < SPARES; slot++) {
        size_t *block = __atomic_exchange_n(&spares[slot], NULL, __ATOMIC_ACQ_REL);
        if (block && *block >= capacity && *block <= 2 * capacity) {
            Output old = *out;
            *out = (Output){(uint8_t *)block, old.size, *block};
            if (old.size) memcpy(out->data, old.data, old.size);
            free(old.data);
            return true;
        }
        if (block) free(__atomic_exchange_n(&spares[slot], block, __ATOMIC_ACQ_REL));
    }
    capacity += capacity / 8;  // The next output of about this size will fit too.
    uint8_t *data = realloc(out->data, capacity);
    if (!data) return false;
    out->data = data;
    out->capacity = capacity;
    return true;
}

INLINE bool append(Output *out, const void *data, size_t size) {
    size_t end = out->size + size;
    if (__builtin_expect(end >= out->capacity, false) && !reserve(out, 2 * end + 64)) return false;
    uint8_t *to = out->data + out->size;
    out->size = end;
    if (size == 8) {  // This common size is copied without a call.
        memcpy(to, data, 8);
    } else {
        memcpy(to, data, size);
    }
    return true;
}

INLINE bool append_int64(Output *out, int64_t value) { return append(out, &value, sizeof value); }

// A Python object that owns an output, and lends it as a writable buffer.
typedef struct {
    PyObject_HEAD
    Output output;
} Owner;

static PyTypeObject *owner_type;

static int lend(PyObject *self, Py_buffer *view, int flags) {
    static int64_t nothing;
    Output *out = &((Owner *)self)->output;
    return PyBuffer_FillInfo(view, self, out->data ? (void *)out->data : &nothing, out->size, false, flags);
}

static void free_owner(PyObject *self) {
    release(&((Owner *)self)->output);
    PyObject_Free(self);
    Py_DECREF(owner_type);
}

static PyType_Slot owner_slots[] = {{Py_bf_getbuffer, lend}, {Py_tp_dealloc, free_owner}, {0}};
static PyType_Spec owner_spec = {
    "shardwright.formats._records.Output", sizeof(Owner), 0, Py_TPFLAGS_DEFAULT, owner_slots};

// Takes over the outputs. Returns a list of them if `is_valid`, and otherwise None.
static PyObject *finish(Output *outputs, Py_ssize_t count, bool is_valid) {
    PyObject *list = is_valid ? PyList_New(count) : Py_NewRef(Py_None);
    for (Py_ssize_t i = 0; i < count; i++) {
        Owner *owner = is_valid && list ? PyObject_New(Owner, owner_type) : NULL;
        if (owner) {
            owner->output = outputs[i];
            PyList_SetItem(list, i, (PyObject *)owner);
        } else {
            free(outputs[i].data);
            if (is_valid) Py_CLEAR(list);
        }
    }
    return list;
}

// The C form of `formats.base.Serialized`.
typedef struct {
    int64_t buffer, start, stop;
} Span;

typedef struct {
    Py_buffer *buffers;
    Py_ssize_t buffer_count, count;
    const Span *spans;
} Records;

static void close_records(Records *records) {
    while (records->buffer_count) PyBuffer_Release(&records->buffers[--records->buffer_count]);
    free(records->buffers);
}

// Sets an exception if it fails.
static bool open_records(Records *records, PyObject *list, const Py_buffer *spans) {
    Py_ssize_t count = PyList_Size(list);
    *records = (Records){calloc(count + 1, sizeof(Py_buffer)), 0, spans->len / sizeof(Span), spans->buf};
    if (!records->buffers) return PyErr_NoMemory();
    for (; records->buffer_count < count; records->buffer_count++) {
        PyObject *item = PyList_GetItem(list, records->buffer_count);
        if (!item || PyObject_GetBuffer(item, &records->buffers[records->buffer_count], PyBUF_SIMPLE)) {
            close_records(records);
            return false;
        }
    }
    return true;
}

INLINE bool record_at(const Records *records, Py_ssize_t number, Input *record) {
    if (number >= records->count) return false;
    Span span = records->spans[number];
    if (span.buffer < 0 || span.buffer >= records->buffer_count) return false;
    const Py_buffer *buffer = &records->buffers[span.buffer];
    if (span.start < 0 || span.start > span.stop || span.stop > buffer->len) return false;
    *record = (Input){(uint8_t *)buffer->buf + span.start, (uint8_t *)buffer->buf + span.stop};
    return true;
}

// Shuffled records are far apart in memory, so a later one is fetched while this one is decoded.
INLINE bool next_record(const Records *records, Py_ssize_t number, Input *record) {
    if (record_at(records, number + 4, record)) {
        for (uint64_t at = 0; at < 256 && at < bytes_left(record); at += 64) {
            __builtin_prefetch(record->at + at);
        }
    }
    return record_at(records, number, record);
}

// Sizes the outputs as if all records were like the first, which saves copying them as they grow.
static void extrapolate(const Records *records, Output *outputs, Py_ssize_t count) {
    double bytes = 0, first = records->spans[0].stop - records->spans[0].start + 1;
    for (Py_ssize_t i = 0; i < records->count; i++) {
        bytes += records->spans[i].stop - records->spans[i].start + 1;
    }
    double factor = bytes / first < records->count ? bytes / first : records->count;
    // If this fails, `append` tries again with less.
    for (Py_ssize_t i = 0; factor > 1 && i < count; i++) reserve(&outputs[i], 1.01 * factor * outputs[i].size);
}
