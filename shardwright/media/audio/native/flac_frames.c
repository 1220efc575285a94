// Checks a FLAC file by parsing every code of every frame and both of its checksums. It omits
// the arithmetic that turns the codes into samples, which is most of a decoder's time.
// It only ever says yes or "ask libsndfile", so an unusual file needs no code here.

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define WINDOW 57  // The bits that a peek is sure to hold.

typedef struct {
    const uint8_t *data;
    uint64_t size;
    uint64_t bit;  // It may run past the end, where all is zero.
} Reader;

typedef struct {
    uint32_t rate, channels, depth, largest_block;
    uint64_t samples;
} Stream;

static uint8_t crc8_table[256];
static uint16_t crc16_table[8][256];

static void make_tables(void) {
    for (int byte = 0; byte < 256; byte++) {
        uint32_t small = byte, large = byte << 8;
        for (int step = 0; step < 8; step++) {
            small = small << 1 ^ (small & 0x80 ? 0x07 : 0);
            large = large << 1 ^ (large & 0x8000 ? 0x8005 : 0);
        }
        crc8_table[byte] = small;
        crc16_table[0][byte] = large;
    }
    for (int zeros = 1; zeros < 8; zeros++)
        for (int byte = 0; byte < 256; byte++) {
            uint16_t before = crc16_table[zeros - 1][byte];
            crc16_table[zeros][byte] = before << 8 ^ crc16_table[0][before >> 8];
        }
}

static uint8_t crc8(const uint8_t *data, uint64_t size) {
    uint8_t crc = 0;
    while (size--) crc = crc8_table[crc ^ *data++];
    return crc;
}

static uint16_t crc16(const uint8_t *data, uint64_t size) {
    uint16_t crc = 0;
    for (; size >= 8; size -= 8, data += 8) {
        crc = crc16_table[7][data[0] ^ crc >> 8] ^ crc16_table[6][data[1] ^ (crc & 255)];
        for (int place = 2; place < 8; place++) crc ^= crc16_table[7 - place][data[place]];
    }
    while (size--) crc = crc << 8 ^ crc16_table[0][crc >> 8 ^ *data++];
    return crc;
}

INLINE bool is_past_the_end(const Reader *in) { return in->bit > 8 * in->size; }

INLINE uint64_t peek(const Reader *in) {
    uint64_t word = 0, at = in->bit >> 3;
    if (__builtin_expect(at + 8 <= in->size, 1)) memcpy(&word, in->data + at, 8);
    else if (at < in->size) memcpy(&word, in->data + at, in->size - at);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word << (in->bit & 7);
}

INLINE uint64_t take(Reader *in, int count) {
    uint64_t value = peek(in) >> (64 - count);
    in->bit += count;
    return value;
}

// The number of zeros before the next one.
INLINE uint64_t take_unary(Reader *in) {
    uint64_t start = in->bit;
    while (!(peek(in) >> 32) && !is_past_the_end(in)) in->bit += 32;
    in->bit += __builtin_clzll(peek(in) | 1) + 1;
    return in->bit - start - 1;
}

INLINE bool skip_rice_codes(Reader *in, uint32_t count, int low_bits) {
    while (count) {
        if (count >= 4 && low_bits <= 12) {
            uint64_t word = peek(in);
            int used = 0;
            for (int code = 0; code < 4; code++) {
                int length = __builtin_clzll(word | 1) + 1 + low_bits;
                word <<= length & 63;
                used += length;
            }
            if (__builtin_expect(used <= WINDOW, 1)) {
                in->bit += used;
                count -= 4;
                continue;
            }
        }
        if (take_unary(in) >> (31 - low_bits) || is_past_the_end(in)) return false;
        in->bit += low_bits;
        count--;
    }
    return true;
}

INLINE bool skip_residual(Reader *in, uint32_t block, uint32_t order) {
    int method = take(in, 2), halvings = take(in, 4), width = 4 + method;
    uint32_t length = block >> halvings;
    if (method > 1 || length << halvings != block || length <= order) return false;
    for (uint32_t partition = 0; partition < 1u << halvings; partition++) {
        uint32_t count = partition ? length : length - order;
        int low_bits = take(in, width);
        if (low_bits == (1 << width) - 1) {
            uint64_t each = take(in, 5);
            in->bit += each * count;
        } else if (!skip_rice_codes(in, count, low_bits)) return false;
    }
    return true;
}

INLINE bool skip_subframe(Reader *in, uint32_t block, uint64_t depth) {
    uint32_t kind = take(in, 7);
    uint64_t wasted = take(in, 1) ? take_unary(in) + 1 : 0;
    if (wasted >= depth) return false;
    depth -= wasted;
    if (kind <= 1) {  // Constant, or verbatim.
        in->bit += depth * (kind ? block : 1);
        return true;
    }
    bool is_fixed = kind >= 8 && kind <= 12;
    if (!is_fixed && (kind < 32 || kind > 63)) return false;
    uint32_t order = is_fixed ? kind - 8 : kind - 31;
    in->bit += depth * order;
    if (!is_fixed) {
        uint32_t precision = take(in, 4) + 1, shift = take(in, 5);
        if (precision == 16 || shift > 15) return false;
        in->bit += precision * order;
    }
    return skip_residual(in, block, order);
}

// A frame's number is coded as a character is in UTF-8.
INLINE bool has_number(Reader *in, uint64_t expected) {
    int ones = __builtin_clzll(~peek(in) | 1);
    if (ones == 1 || ones > 6) return false;
    uint64_t number = take(in, 8) & 0x7F >> ones;
    for (int byte = 1; byte < ones; byte++) {
        if (take(in, 2) != 2) return false;
        number = number << 6 | take(in, 6);
    }
    return number == expected;
}

// Returns the frame's samples, or 0. Only frames of a fixed size are taken, as encoders write.
INLINE uint32_t check_frame(Reader *in, const Stream *stream, uint64_t number) {
    static const uint32_t rates[12] = {0,     88200, 176400, 192000, 8000,  16000,
                                       22050, 24000, 32000,  44100,  48000, 96000};
    static const uint32_t depths[8] = {0, 8, 12, 1, 16, 20, 24, 32};
    uint64_t start = in->bit >> 3;
    if (take(in, 16) != 0xFFF8) return 0;
    uint32_t size_code = take(in, 4), rate_code = take(in, 4), layout = take(in, 4);
    uint32_t depth = depths[take(in, 3)];
    if (take(in, 1) || !size_code || rate_code == 15 || layout > 10) return 0;
    if (!has_number(in, number)) return 0;
    uint32_t block = size_code == 1   ? 192
                     : size_code <= 5 ? 144u << size_code
                     : size_code <= 7 ? take(in, 8 * (size_code - 5)) + 1
                                      : 1u << size_code;
    uint32_t rate = rate_code < 12    ? rates[rate_code]
                    : rate_code == 12 ? take(in, 8) * 1000
                                      : take(in, 16) * (rate_code == 14 ? 10 : 1);
    in->bit += 8;
    if (is_past_the_end(in) || crc8(in->data + start, (in->bit >> 3) - start)) return 0;
    if ((rate_code && rate != stream->rate) || (depth && depth != stream->depth)) return 0;
    if ((layout < 8 ? layout + 1 : 2) != stream->channels || block > stream->largest_block) return 0;
    for (uint32_t channel = 0; channel < stream->channels; channel++) {
        bool is_a_difference = layout >= 8 && channel == (layout != 9);
        if (!skip_subframe(in, block, stream->depth + is_a_difference)) return 0;
    }
    if (in->bit & 7 && take(in, 8 - (in->bit & 7))) return 0;
    in->bit += 16;
    return is_past_the_end(in) || crc16(in->data + start, (in->bit >> 3) - start) ? 0 : block;
}

INLINE bool check_file(const uint8_t *data, uint64_t size) {
    Reader in = {data, size, 0};
    if (size < 42 || take(&in, 32) != 0x664C6143 || (peek(&in) >> 32 & 0x7FFFFFFF) != 34) return false;
    Reader info = {data, size, 8 * 8};
    Stream stream;
    uint32_t smallest_block = take(&info, 16);
    stream.largest_block = take(&info, 16);
    info.bit += 48;
    stream.rate = take(&info, 20);
    stream.channels = take(&info, 3) + 1;
    stream.depth = take(&info, 5) + 1;
    stream.samples = take(&info, 36);
    if (smallest_block != stream.largest_block || stream.depth > 24) return false;
    for (bool is_last = false; !is_last;) {
        is_last = take(&in, 8) >> 7;
        uint64_t length = take(&in, 24);
        in.bit += 8 * length;
        if (is_past_the_end(&in)) return false;
    }
    uint64_t samples = 0;
    for (uint64_t number = 0; samples < stream.samples; number++) {
        uint32_t block = check_frame(&in, &stream, number);
        samples += block;
        if (!block || (block != stream.largest_block && samples != stream.samples)) return false;
    }
    return samples && samples == stream.samples && in.bit == 8 * size;
}

static bool check_anywhere(const uint8_t *data, uint64_t size) { return check_file(data, size); }

#if defined(__x86_64__)
__attribute__((target("lzcnt,bmi2"))) static bool check_with_bmi(const uint8_t *data, uint64_t size) {
    return check_file(data, size);
}
#define CHECK (__builtin_cpu_supports("bmi2") ? check_with_bmi : check_anywhere)
#else
#define CHECK check_anywhere
#endif

static PyObject *check(PyObject *module, PyObject *argument) {
    Py_buffer view;
    if (PyObject_GetBuffer(argument, &view, PyBUF_SIMPLE)) return NULL;
    bool is_sound;
    Py_BEGIN_ALLOW_THREADS
    is_sound = CHECK(view.buf, view.len);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&view);
    return PyBool_FromLong(is_sound);
}

static PyMethodDef methods[] = {{"check", check, METH_O, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_flac_frames", NULL, -1, methods};

PyMODINIT_FUNC PyInit__flac_frames(void) {
    make_tables();
    return PyModule_Create(&definition);
}
