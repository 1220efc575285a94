// Checks that JSON Lines fit known types, and cuts them into columns of text, which Arrow casts.
//
// It never rejects a file. It gives up on anything unusual, and a full parser then takes the block.
// A first pass only counts. If the columns have buffers, a second pass does the same and fills them.

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The first byte of a word must be its lowest."
#endif

// The text is a bytes object, so it ends with a NUL, which no step accepts. Each step returns the
// position after what it has accepted, or NULL.
typedef const uint8_t *At;
typedef uint8_t Chunk __attribute__((vector_size(16)));
enum { NOTHING, BOOL, INT, DOUBLE, TEXT, LIST, RECORD, JSON };
enum { VALID, OFFSETS, DATA, BUFFERS };
// An integer with this many digits is exact in a double, or fits in 64 bits.
enum { EXACT_DIGITS = 15, INT64_DIGITS = 18 };
// With these limits, a number can neither overflow nor underflow.
enum { FRACTION_DIGITS = 100, EXPONENT_DIGITS = 2 };
enum { JSON_DEPTH = 32, JSON_KEYS = 64 };

typedef struct Column {
    const char *name;
    Py_ssize_t name_size, count, required;  // `required` counts the children that are not nullable.
    int kind, is_nullable, is_large;
    struct Column *children;
    At last_object;           // The last object in which this key occurred.
    Py_ssize_t length, size;  // The number of its values so far, and of their bytes.
    Py_buffer buffers[BUFFERS];
} Column;

typedef struct {
    At end;
    const Column *row;
    int64_t max_missing;  // How many more nulls may stand in for keys that are not in the text.
} Block;

#define EACH_CHILD(column) \
    for (Column *child = (column)->children; child < (column)->children + (column)->count; child++)

static At read_value(At at, Block *block, Column *column);

static inline void add_bytes(Column *column, const void *data, Py_ssize_t size) {
    uint8_t *out = column->buffers[DATA].buf;
    if (out) memcpy(out + column->size, data, size);
    column->size += size;
}

static inline void end_value(Column *column, bool is_valid) {
    uint8_t *valid = column->buffers[VALID].buf;
    int64_t *offsets = column->buffers[OFFSETS].buf;
    size_t row = column->length++;
    if (!valid) return;
    valid[row / 8] |= is_valid << row % 8;
    offsets[row + 1] = column->kind == LIST ? column->children->length : column->size;
}

static void add_null(Block *block, Column *column) {
    if (column->kind == RECORD) EACH_CHILD(column) add_null(block, child);
    block->max_missing--;
    end_value(column, false);
}

static inline At skip_spaces(At at) {
    while (*at == ' ' || *at == '\t') at++;
    return at;
}

static inline At skip_word(At at, const char *word) {
    while (*word)
        if (*at++ != *word++) return NULL;
    return at;
}

static inline At skip_digits(At at, int limit) {
    At start = at;
    while (*at >= '0' && *at <= '9') at++;
    return at > start && at - start <= limit ? at : NULL;
}

static At skip_integer(At at, int limit) {
    at += *at == '-';
    return *at == '0' ? at + 1 : skip_digits(at, limit);
}

static At skip_real(At start) {
    At at = skip_integer(start, EXACT_DIGITS);
    if (at && *at == '.') at = skip_digits(at + 1, FRACTION_DIGITS);
    if (at && (*at | 32) == 'e') at = skip_digits(at + 1 + (at[1] == '-' || at[1] == '+'), EXPONENT_DIGITS);
    // The integer -0 is 0, and Arrow would cast it to -0.0.
    return at && at - start == 2 && start[1] == '0' && start[0] == '-' ? NULL : at;
}

// Returns the next quote, backslash or control character. It copies what precedes that to `out`,
// if there is one, and may write up to 16 bytes more.
static inline At skip_plain(At at, At end, uint8_t *out) {
    for (Chunk chunk; end - at >= 16; at += 16) {
        uint64_t halves[2];
        memcpy(&chunk, at, 16);
        if (out) out = (uint8_t *)memcpy(out, &chunk, 16) + 16;
        chunk = (Chunk)((chunk == '"') | (chunk == '\\') | (chunk < ' '));
        memcpy(halves, &chunk, 16);
        if (halves[0] | halves[1])
            return halves[0] ? at + __builtin_ctzll(halves[0]) / 8 : at + 8 + __builtin_ctzll(halves[1]) / 8;
    }
    for (; *at != '"' && *at != '\\' && *at >= ' '; at++)
        if (out) *out++ = *at;
    return at;
}

// Returns the value of the escape \uXXXX at `at`, or -1.
static inline int32_t code_unit(At at) {
    int32_t unit = 0;
    if (at[0] != '\\' || at[1] != 'u') return -1;
    for (int n = 2; n < 6; n++) {
        int letter = at[n] | 32;
        if (at[n] >= '0' && at[n] <= '9') unit = 16 * unit + at[n] - '0';
        else if (letter >= 'a' && letter <= 'f') unit = 16 * unit + letter - 'a' + 10;
        else return -1;
    }
    return unit;
}

// Half of a surrogate pair has no UTF-8.
static At read_code_point(At at, Column *column) {
    int32_t code = code_unit(at);
    if (code >> 10 == 0xD800 >> 10) {
        int32_t low = code_unit(at += 6);
        if (low >> 10 != 0xDC00 >> 10) return NULL;
        code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    } else if (code < 0 || code >> 10 == 0xDC00 >> 10)
        return NULL;
    if (column->kind == JSON && (code < ' ' || code == '"' || code == '\\')) return NULL;
    int size = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    uint8_t utf8[4];
    for (int n = size - 1; n; n--, code >>= 6) utf8[n] = 0x80 | (code & 0x3F);
    utf8[0] = size > 1 ? 0xFF00 >> size | code : code;
    add_bytes(column, utf8, size);
    return at + 6;
}

static At read_string(At at, Block *block, Column *column) {
    static const uint8_t escaped[256] = {['"'] = '"',  ['\\'] = '\\', ['/'] = '/',  ['b'] = '\b',
                                         ['f'] = '\f', ['n'] = '\n',  ['r'] = '\r', ['t'] = '\t'};
    uint8_t *out = column->buffers[DATA].buf;
    if (*at++ != '"') return NULL;
    while (at) {
        At start = at;
        at = out ? skip_plain(at, block->end, out + column->size) : skip_plain(at, block->end, NULL);
        column->size += at - start;
        if (*at != '\\') return *at == '"' ? at + 1 : NULL;
        if (escaped[at[1]] && column->kind == JSON && at[1] != '/') add_bytes(column, at, 2), at += 2;
        else if (escaped[at[1]]) add_bytes(column, escaped + at[1], 1), at += 2;
        else at = read_code_point(at, column);
    }
    return NULL;
}

// Accepts only a number that Python would write in the same way.
static At skip_shortest_number(At start) {
    At digits = start + (*start == '-'), point = skip_integer(start, INT64_DIGITS);
    if (!point || *point != '.') return digits > start && *digits == '0' ? NULL : point;
    At at = skip_digits(point + 1, EXACT_DIGITS);
    if (!at || at - digits - 1 > EXACT_DIGITS || skip_word(digits, "0.0000")) return NULL;
    return at[-1] == '0' && at - point > 2 ? NULL : at;
}

static At copy_json(At at, Block *block, Column *column, int depth);

// Copies an array or an object. A key may have no escape, so that equal keys have equal bytes.
static At copy_members(At at, Block *block, Column *column, int depth) {
    At keys[JSON_KEYS];
    int count = 0;
    uint8_t closer = *at == '{' ? '}' : ']';
    add_bytes(column, at, 1);
    at = skip_spaces(at + 1);
    while (*at != closer || count) {
        if (closer == '}') {
            At end = *at == '"' ? skip_plain(at + 1, block->end, NULL) : NULL;
            if (!end || *end++ != '"' || count == JSON_KEYS) return NULL;
            for (int n = 0; n < count; n++)
                if (!memcmp(keys[n], at, end - at)) return NULL;
            keys[count] = at;
            add_bytes(column, at, end - at), add_bytes(column, ": ", 2);
            if (*(at = skip_spaces(end)) != ':') return NULL;
            at = skip_spaces(at + 1);
        }
        if (!(at = copy_json(at, block, column, depth + 1))) return NULL;
        if (*(at = skip_spaces(at)) != ',') break;
        add_bytes(column, ", ", 2);
        at = skip_spaces(at + 1), count++;
    }
    return *at == closer ? add_bytes(column, at, 1), at + 1 : NULL;
}

// Copies any value, as `json.dumps` writes it without `ensure_ascii`.
static At copy_json(At start, Block *block, Column *column, int depth) {
    At at;
    switch (*start) {
    case '{': case '[': return depth < JSON_DEPTH ? copy_members(start, block, column, depth) : NULL;
    case '"':
        add_bytes(column, start, 1);
        at = read_string(start, block, column);
        return add_bytes(column, start, 1), at;
    case 'n': at = skip_word(start, "null"); break;
    case 't': at = skip_word(start, "true"); break;
    case 'f': at = skip_word(start, "false"); break;
    default: at = skip_shortest_number(start);
    }
    if (at) add_bytes(column, start, at - start);
    return at;
}

static At read_list(At at, Block *block, Column *element) {
    if (*at != '[') return NULL;
    if (*skip_spaces(at + 1) == ']') return skip_spaces(at + 1) + 1;
    do at = read_value(at + 1, block, element);
    while (at && *at == ',');
    return at && *at == ']' ? at + 1 : NULL;
}

// Keys usually keep their order, so the search starts after the last one that was found.
static Column *find_child(Column *record, Py_ssize_t *next, At name, Py_ssize_t size) {
    for (Py_ssize_t tried = 0; tried < record->count; tried++) {
        Column *child = record->children + *next;
        if (++*next == record->count) *next = 0;
        if (child->name_size == size && !memcmp(child->name, name, size)) return child;
    }
    return NULL;
}

static At read_object(At at, Block *block, Column *record) {
    At object = at;
    Py_ssize_t next = 0, found = 0, required = record->required;
    if (*at != '{') return NULL;
    if (*skip_spaces(at + 1) == '}') at = skip_spaces(at + 1);
    else do {
        if (*(at = skip_spaces(at + 1)) != '"') return NULL;
        At name = at + 1;
        if (*(at = skip_plain(name, block->end, NULL)) != '"') return NULL;
        Column *child = find_child(record, &next, name, at - name);
        if (!child || child->last_object == object || *(at = skip_spaces(at + 1)) != ':') return NULL;
        child->last_object = object;
        found++, required -= !child->is_nullable;
        at = read_value(at + 1, block, child);
    } while (at && *at == ',');
    if (!at || *at != '}' || required) return NULL;
    if (found < record->count && record != block->row) return NULL;  // Only a row may lack a key.
    if (found < record->count) EACH_CHILD(record) if (child->last_object != object) add_null(block, child);
    return at + 1;
}

// It also skips the spaces on both sides.
static At read_value(At at, Block *block, Column *column) {
    At start = skip_spaces(at);
    if (block->max_missing < 0) return NULL;
    if (*start == 'n') {
        if (!column->is_nullable || !(at = skip_word(start, "null"))) return NULL;
        return add_null(block, column), skip_spaces(at);
    }
    switch (column->kind) {
    case BOOL: at = skip_word(start, *start == 't' ? "true" : "false"); break;
    case INT: at = skip_integer(start, column->is_large ? INT64_DIGITS : EXACT_DIGITS); break;
    case DOUBLE: at = skip_real(start); break;
    case TEXT: at = read_string(start, block, column); break;
    case LIST: at = read_list(start, block, column->children); break;
    case RECORD: at = read_object(start, block, column); break;
    case JSON: at = copy_json(start, block, column, 0); break;
    default: return NULL;
    }
    if (!at) return NULL;
    if (column->kind < TEXT) add_bytes(column, start, at - start);
    return end_value(column, true), skip_spaces(at);
}

static bool read_lines(At at, Block *block, Column *row) {
    while (at < block->end) {
        if (!(at = read_value(at, block, row))) return false;
        at += *at == '\r' && at[1] == '\n';
        if (at < block->end && *at++ != '\n') return false;
    }
    return true;
}
