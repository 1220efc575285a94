// Reads the bits of a FLAC file, and computes its checksums.

#define WINDOW 57  // The bits that a peek is sure to hold.

typedef struct {
    const uint8_t *data;
    uint64_t size;
    uint64_t bit;  // It may run past the end, where all is zero.
} Reader;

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

INLINE int32_t take_signed(Reader *in, int count) {
    int64_t value = count ? (int64_t)peek(in) >> (64 - count) : 0;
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
