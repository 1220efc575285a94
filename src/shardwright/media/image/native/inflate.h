/* Inflates a whole zlib stream whose size is known. It declines every stream that zlib refuses.
 *
 * With all of the input and the output in memory it keeps no window and no state between calls,
 * which is where zlib spends its time on small images.
 */

enum {
    LONGEST_CODE = 15,
    LITERAL_BITS = 11, /* Longer codes are rare, and are decoded a bit at a time. */
    DISTANCE_BITS = 8,
    LENGTH_CODE_BITS = 7,
    END_SYMBOL = 256,
    NO_SYMBOL = 288,
    INFLATE_SLACK = 32, /* Both buffers need this many bytes after their ends. */
};

typedef struct {
    const uint8_t *next, *end;
    uint64_t bits;
    unsigned count; /* The bits that are left to take. */
} DeflateInput;

/* An entry of `table` is a symbol times 256 plus the length of its code. */
typedef struct {
    uint32_t table[1 << LITERAL_BITS];
    uint16_t counts[LONGEST_CODE + 1], symbols[NO_SYMBOL];
} DeflateCode;

/* Makes at least 56 bits available. It fails once the input is exhausted. */
INLINE bool fill_input(DeflateInput *in) {
    if (in->next > in->end + 8) return false;
    uint64_t word;
    memcpy(&word, in->next, 8);
    in->bits |= word << in->count;
    in->next += (63 - in->count) >> 3;
    in->count |= 56;
    return true;
}

INLINE unsigned take_input(DeflateInput *in, unsigned count) {
    unsigned value = in->bits & ((1u << count) - 1);
    in->bits >>= count;
    in->count -= count;
    return value;
}

/* Skips to the next whole byte, and gives back the bytes that were read ahead. */
INLINE void align_input(DeflateInput *in) {
    in->next -= in->count >> 3;
    in->bits = in->count = 0;
}

/* A code must use all of its patterns. As in zlib, `may_be_sparse` allows one code, or none. */
static bool make_deflate_code(DeflateCode *code, const uint8_t *lengths, int count, int table_bits,
                              bool may_be_sparse) {
    memset(code->counts, 0, sizeof code->counts);
    for (int symbol = 0; symbol < count; symbol++) code->counts[lengths[symbol]]++;
    int unused = 1, places[LONGEST_CODE + 2] = {0};
    for (int length = 1; length <= LONGEST_CODE; length++) {
        unused = 2 * unused - code->counts[length];
        if (unused < 0) return false;
        places[length + 1] = places[length] + code->counts[length];
    }
    if (unused && !(may_be_sparse && places[LONGEST_CODE + 1] == code->counts[1])) return false;
    for (int symbol = 0; symbol < count; symbol++)
        if (lengths[symbol]) code->symbols[places[lengths[symbol]]++] = symbol;
    /* Codes are stored with their first bit lowest, so a table doubles by repeating itself. */
    const uint16_t *symbol = code->symbols;
    unsigned reversed = 0;
    code->table[0] = NO_SYMBOL << 8;
    for (int length = 1; length <= table_bits; length++) {
        unsigned half = 1u << (length - 1);
        memcpy(code->table + half, code->table, half * sizeof *code->table);
        for (int left = code->counts[length]; left; left--) {
            code->table[reversed] = *symbol++ << 8 | length;
            unsigned zeros = reversed ^ (2 * half - 1);
            unsigned carry = 1u << (31 - __builtin_clz(zeros | 1));
            reversed = (reversed & (carry - 1)) | carry;
        }
    }
    return true;
}

static uint32_t find_long_code(const DeflateCode *code, uint64_t bits) {
    for (int length = 1, place = 0, skipped = 0; length <= LONGEST_CODE; length++, bits >>= 1) {
        place = 2 * place + (bits & 1);
        if (place < code->counts[length]) return code->symbols[skipped + place] << 8 | length;
        place -= code->counts[length];
        skipped += code->counts[length];
    }
    return NO_SYMBOL << 8;
}

INLINE unsigned take_symbol(DeflateInput *in, const DeflateCode *code, int table_bits) {
    uint32_t entry = code->table[in->bits & ((1 << table_bits) - 1)];
    if (__builtin_expect(entry == NO_SYMBOL << 8, 0)) entry = find_long_code(code, in->bits);
    in->bits >>= entry & 63;
    in->count -= entry & 63;
    return entry >> 8;
}

static bool make_fixed_codes(DeflateCode *literals, DeflateCode *distances) {
    uint8_t lengths[NO_SYMBOL];
    for (int n = 0; n < NO_SYMBOL; n++) lengths[n] = n < 144 ? 8 : n < 256 ? 9 : n < 280 ? 7 : 8;
    if (!make_deflate_code(literals, lengths, NO_SYMBOL, LITERAL_BITS, false)) return false;
    memset(lengths, 5, 32);
    return make_deflate_code(distances, lengths, 32, DISTANCE_BITS, false);
}

static bool read_dynamic_codes(DeflateInput *in, DeflateCode *literals, DeflateCode *distances) {
    static const uint8_t order[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
    int literal_count = 257 + take_input(in, 5), distance_count = 1 + take_input(in, 5);
    int given = 4 + take_input(in, 4), total = literal_count + distance_count;
    if (literal_count > 286 || distance_count > 30) return false;
    uint8_t lengths[286 + 30] = {0};
    for (int n = 0; n < given; n++) {
        if (!fill_input(in)) return false;
        lengths[order[n]] = take_input(in, 3);
    }
    DeflateCode *length_code = distances; /* It is done with before the distances are made. */
    if (!make_deflate_code(length_code, lengths, sizeof order, LENGTH_CODE_BITS, false))
        return false;
    for (int n = 0; n < total;) {
        if (!fill_input(in)) return false;
        unsigned symbol = take_symbol(in, length_code, LENGTH_CODE_BITS);
        if (symbol < 16) {
            lengths[n++] = symbol;
            continue;
        }
        int repeats = symbol == 16   ? 3 + take_input(in, 2)
                      : symbol == 17 ? 3 + take_input(in, 3)
                                     : 11 + take_input(in, 7);
        if (n + repeats > total || (symbol == 16 && !n)) return false;
        memset(lengths + n, symbol == 16 ? lengths[n - 1] : 0, repeats);
        n += repeats;
    }
    return make_deflate_code(literals, lengths, literal_count, LITERAL_BITS, true) &&
           make_deflate_code(distances, lengths + literal_count, distance_count, DISTANCE_BITS,
                             true);
}

/* Returns the end of what it wrote, or NULL. */
FOR_EACH_PROCESSOR static uint8_t *inflate_block(DeflateInput *input, const DeflateCode *literals,
                                                 const DeflateCode *distances, size_t window,
                                                 const uint8_t *start, uint8_t *out,
                                                 const uint8_t *end) {
    static const uint16_t least_length[] = {3,  4,  5,  6,  7,  8,  9,  10, 11,  13,  15,  17,  19,  23, 27,
                                            31, 35, 43, 51, 59, 67, 83, 99, 115, 131, 163, 195, 227, 258};
    static const uint8_t length_bits[] = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2,
                                          2, 3, 3, 3, 3, 4, 4, 4, 4, 5, 5, 5, 5, 0};
    DeflateInput in = *input; /* A copy can stay in registers. */
    while (out <= end && fill_input(&in)) {
        unsigned symbol = take_symbol(&in, literals, LITERAL_BITS);
        if (symbol < END_SYMBOL) { /* Three codes fit in the available bits. */
            *out++ = symbol;
            symbol = take_symbol(&in, literals, LITERAL_BITS);
            if (symbol < END_SYMBOL) {
                *out++ = symbol;
                symbol = take_symbol(&in, literals, LITERAL_BITS);
                if (symbol < END_SYMBOL) {
                    *out++ = symbol;
                    continue;
                }
            }
        }
        if (symbol == END_SYMBOL) {
            *input = in;
            return out <= end ? out : NULL;
        }
        if (symbol > 285 || !fill_input(&in)) return NULL;
        ptrdiff_t length = least_length[symbol - 257] + take_input(&in, length_bits[symbol - 257]);
        symbol = take_symbol(&in, distances, DISTANCE_BITS);
        if (symbol > 29) return NULL;
        unsigned bits = symbol / 2 - (symbol > 1);
        size_t distance = 1 + (((symbol & 1) + 2 * (symbol > 1)) << bits) + take_input(&in, bits);
        if (length > end - out || distance > least(out - start, window)) return NULL;
        const uint8_t *from = out - distance;
        if (distance >= 8)
            for (ptrdiff_t n = 0; n < length; n += 8) memcpy(out + n, from + n, 8);
        else if (distance == 1)
            memset(out, *from, length);
        else
            for (ptrdiff_t n = 0; n < length; n++) out[n] = from[n];
        out += length;
    }
    return NULL;
}

static uint8_t *copy_stored_block(DeflateInput *in, uint8_t *out, const uint8_t *end) {
    align_input(in);
    if (in->end - in->next < 4) return NULL;
    uint16_t size[2];
    memcpy(size, in->next, 4);
    in->next += 4;
    if ((size[0] ^ size[1]) != 0xFFFF || size[0] > in->end - in->next || size[0] > end - out)
        return NULL;
    memcpy(out, in->next, size[0]);
    in->next += size[0];
    return out + size[0];
}

FOR_EACH_PROCESSOR static uint32_t adler_checksum(const uint8_t *data, size_t size) {
    enum { MODULUS = 65521, PIECE = 4096 }; /* The sums of a piece fit in 32 bits. */
    uint64_t low = 1, high = 0;
    for (size_t count; size; size -= count, data += count) {
        count = least(size, PIECE);
        uint32_t sum = 0, weighted = 0;
        int16_t weight = count;
        for (size_t n = 0; n < count; n++, weight--) {
            sum += data[n];
            weighted += weight * (int16_t)data[n];
        }
        high = (high + low * count + weighted) % MODULUS;
        low = (low + sum) % MODULUS;
    }
    return high << 16 | low;
}

INLINE uint32_t big_endian_32(const uint8_t *bytes) {
    uint32_t value;
    memcpy(&value, bytes, 4);
    return __builtin_bswap32(value);
}

/* Whether `data` is exactly one stream of exactly `out_size` bytes. */
static bool inflate_exactly(const uint8_t *data, size_t size, uint8_t *start, size_t out_size) {
    enum { DEFLATE = 8, HAS_DICTIONARY = 32 };
    if (size < 6 || (data[0] & 15) != DEFLATE || data[0] >> 4 > 7 || data[1] & HAS_DICTIONARY ||
        (data[0] << 8 | data[1]) % 31)
        return false;
    size_t window = 256 << (data[0] >> 4);
    DeflateInput in = {data + 2, data + size - 4};
    DeflateCode literals, distances;
    uint8_t *out = start, *end = start + out_size;
    for (bool is_last = false; !is_last;) {
        if (!fill_input(&in)) return false;
        is_last = take_input(&in, 1);
        unsigned kind = take_input(&in, 2);
        if (kind == 0)
            out = copy_stored_block(&in, out, end);
        else if (kind == 1 ? make_fixed_codes(&literals, &distances)
                           : kind == 2 && read_dynamic_codes(&in, &literals, &distances))
            out = inflate_block(&in, &literals, &distances, window, start, out, end);
        else
            return false;
        if (!out) return false;
    }
    align_input(&in);
    return out == end && in.next == in.end &&
           big_endian_32(in.end) == adler_checksum(start, out_size);
}
