/* Rewrites a JPEG with restart markers, and with every coefficient as it was.
 *
 * A DC value is stored as a step from the one before, and a marker resets that, so DC values are
 * coded again, with tables made for them. The bits of the AC values are copied. */

enum { DC_SIZES = 12 };

typedef struct {
    uint64_t counts[DC_SIZES];
    uint16_t codes[DC_SIZES];
    uint8_t lengths[DC_SIZES];
} DcTable;

typedef struct {
    size_t ac_start; /* In bits. */
    uint16_t ac_bits;
    int16_t dc_step;
} CodedBlock;

typedef struct {
    uint8_t *next;
    uint64_t pending; /* At the bottom. */
    unsigned count;
} Writer;

INLINE int size_of(int step) { return step ? 32 - __builtin_clz((unsigned)abs(step)) : 0; }

/* Finds every block, and counts the sizes of the steps that the new interval gives. */
static bool find_blocks(const Jpeg *jpeg, const Scan *scan, size_t interval, CodedBlock *blocks,
                        DcTable tables[2]) {
    int last_dc[3];
    for (Cursor cursor = {0}; cursor.unit < scan->units;) {
        if (!seek(jpeg, scan, &cursor, cursor.unit)) return false;
        if (cursor.unit % interval == 0) memset(last_dc, 0, sizeof last_dc);
        size_t at = 0;
        for (int block = 0; block < jpeg->blocks; block++) {
            int number = jpeg->component_of[block], *dc = cursor.dc + number;
            if (!read_dc(&cursor.reader, jpeg->component[number].dc, dc)) return false;
            size_t ac_start = position(&cursor.reader, scan->stream);
            if (!pass_ac(&cursor.reader, jpeg->component[number].ac)) return false;
            at = position(&cursor.reader, scan->stream);
            int step = *dc - last_dc[number];
            if (at > cursor.end || size_of(step) >= DC_SIZES) return false;
            *blocks++ = (CodedBlock){ac_start, (uint16_t)(at - ac_start), (int16_t)step};
            tables[number > 0].counts[size_of(step)]++;
            last_dc[number] = *dc;
        }
        if (++cursor.unit == cursor.stop && cursor.end - at >= 8) return false;
    }
    return true;
}

/* Huffman's method. An extra, rarest symbol keeps the code of all ones, which JPEG forbids. */
static void choose_lengths(DcTable *table) {
    uint64_t weights[DC_SIZES + 1] = {[DC_SIZES] = 1};
    int groups[DC_SIZES + 1];
    for (int k = 0; k <= DC_SIZES; k++) groups[k] = k;
    for (int k = 0; k < DC_SIZES; k++) weights[k] = 2 * table->counts[k];
    for (;;) {
        int lightest = -1, second = -1;
        for (int k = 0; k <= DC_SIZES; k++) {
            if (!weights[k]) continue;
            if (lightest < 0 || weights[k] < weights[lightest]) second = lightest, lightest = k;
            else if (second < 0 || weights[k] < weights[second]) second = k;
        }
        if (second < 0) return;
        weights[lightest] += weights[second];
        weights[second] = 0;
        for (int k = 0; k <= DC_SIZES; k++) {
            if (groups[k] == second) groups[k] = lightest;
            if (groups[k] == lightest && k < DC_SIZES) table->lengths[k]++;
        }
    }
}

INLINE void put_bytes(Writer *writer, const uint8_t *bytes, size_t size) {
    memcpy(writer->next, bytes, size);
    writer->next += size;
}

INLINE void put16(Writer *writer, size_t value) {
    put_bytes(writer, (uint8_t[]){(uint8_t)(value >> 8), (uint8_t)value}, 2);
}

/* At most 56 bits. */
INLINE void put_bits(Writer *writer, uint64_t bits, unsigned count) {
    writer->pending = writer->pending << count | bits;
    writer->count += count;
    uint64_t top = writer->pending << 1 << (63 - writer->count), ones = UINT64_MAX / 255;
    if (!((~top - ones) & top & ones << 7)) { /* No byte is 0xFF. */
        memcpy(writer->next, &(uint64_t){__builtin_bswap64(top)}, 8);
        writer->next += writer->count / 8;
        writer->count %= 8;
    }
    while (writer->count >= 8) {
        uint8_t byte = (uint8_t)(writer->pending >> (writer->count -= 8));
        put_bytes(writer, (uint8_t[]){byte, 0}, 2);
        writer->next -= byte != 0xFF; /* That one is escaped with a zero. */
    }
}

static void put_huffman_table(Writer *writer, int name, const uint8_t *definition) {
    size_t size = 16;
    for (int length = 0; length < 16; length++) size += definition[length];
    put16(writer, 0xFFC4);
    put16(writer, 3 + size);
    *writer->next++ = (uint8_t)name;
    put_bytes(writer, definition, size);
}

static void put_dc_table(Writer *writer, int name, DcTable *table) {
    uint8_t definition[16 + DC_SIZES] = {0}, *symbol = definition + 16;
    choose_lengths(table);
    for (int length = 1, code = 0; length <= 16; length++, code <<= 1) {
        for (int size = 0; size < DC_SIZES; size++) {
            if (table->lengths[size] != length) continue;
            definition[length - 1]++;
            *symbol++ = (uint8_t)size;
            table->codes[size] = (uint16_t)code++;
        }
    }
    put_huffman_table(writer, name, definition);
}

/* `read_header` has checked the segments. */
static void put_header(Writer *writer, const Jpeg *jpeg, const uint8_t *data, size_t interval,
                       DcTable tables[2]) {
    const uint8_t *at = data + 2;
    for (put16(writer, 0xFFD8); at[1] != 0xDA; at += 2 + load16(at + 2))
        if (at[1] != 0xC4 && at[1] != 0xDD) put_bytes(writer, at, 2 + load16(at + 2));
    for (int name = 0; name < 1 + (jpeg->components > 1); name++)
        put_dc_table(writer, name, tables + name);
    for (int name = 0; name < 4; name++)
        if (jpeg->ac[name].prepared)
            put_huffman_table(writer, 0x10 | name, jpeg->ac[name].definition);
    put_bytes(writer, (uint8_t[]){0xFF, 0xDD, 0, 4}, 4);
    put16(writer, interval);
    uint8_t *choices = writer->next + 6; /* Of tables, for each component. */
    put_bytes(writer, at, jpeg->scan - at);
    for (int number = 0; number < jpeg->components; number++)
        choices[2 * number] = (uint8_t)((number > 0) << 4 | (choices[2 * number] & 15));
}

INLINE void put_block(Writer *writer, CodedBlock block, const DcTable *table,
                      const uint8_t *stream) {
    int size = size_of(block.dc_step);
    unsigned value = (block.dc_step - (block.dc_step < 0)) & ((1 << size) - 1);
    put_bits(writer, table->codes[size] << size | value, table->lengths[size] + size);
    for (size_t at = block.ac_start, end = at + block.ac_bits; at < end; at += 56) {
        unsigned count = (unsigned)least(end - at, 56);
        put_bits(writer, load64(stream + at / 8) << at % 8 >> (64 - count), count);
    }
}

/* Returns the size of the new file, which it allocates at `out`; 0 if the old one is damaged, and
 * -1 for want of memory. */
static ptrdiff_t write_restarts(const Jpeg *jpeg, const Scan *scan, const uint8_t *data,
                                size_t size, size_t interval, uint8_t **out) {
    size_t count = scan->units * jpeg->blocks;
    CodedBlock *blocks = malloc(count * sizeof *blocks);
    /* Every byte may need an escape, and a block gains at most a DC value and a marker. */
    *out = malloc(2 * size + 10 * count + 256);
    DcTable tables[2] = {0};
    ptrdiff_t written = blocks && *out ? 0 : -1;
    if (!written && find_blocks(jpeg, scan, interval, blocks, tables)) {
        Writer writer = {*out, 0, 0};
        put_header(&writer, jpeg, data, interval, tables);
        for (size_t unit = 1; unit <= scan->units; unit++) {
            for (int block = 0; block < jpeg->blocks; block++)
                put_block(&writer, blocks[(unit - 1) * jpeg->blocks + block],
                          tables + (jpeg->component_of[block] > 0), scan->stream);
            if (unit % interval && unit < scan->units) continue;
            unsigned spare = -writer.count % 8;
            put_bits(&writer, (1u << spare) - 1, spare);
            put16(&writer, unit < scan->units ? 0xFFD0 + (unit / interval - 1) % 8 : 0xFFD9);
        }
        written = writer.next - *out;
    }
    free(blocks);
    return written;
}
