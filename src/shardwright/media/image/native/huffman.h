/* Reads, or skips, the Huffman-coded blocks of a scan. */

/* One block is at most 64 codes of 31 bits, and bounds are checked between blocks. */
enum { PADDING = 512 };

typedef struct {
    const uint8_t *next;
    uint64_t window; /* The coming bits, at the top. */
    unsigned count;
} Reader;

/* Laid out for the inverse DCT: its rows and its columns come in the order 0 4 2 6 1 3 5 7, and
 * each two rows are interleaved. */
typedef int16_t Block[64];

/* The place in a Block of each coefficient, in the order that they are stored. */
static const uint8_t ZIGZAG[64] = {
    0,  8,  32, 16, 40, 4,  10, 36, 24, 33, 1,  41, 20, 42, 2,  12, 34, 26, 37, 9,  48, 17,
    56, 5,  43, 18, 44, 6,  14, 38, 28, 35, 11, 52, 25, 49, 57, 21, 58, 3,  45, 22, 46, 30,
    39, 13, 50, 27, 53, 59, 19, 60, 7,  47, 15, 54, 29, 51, 61, 23, 62, 31, 55, 63};

/* Keeps the compiler from splitting a table's address in two, which slows every look-up. */
#define IN_A_REGISTER(pointer) __asm__("" : "+r"(pointer))

INLINE uint64_t load64(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, 8);
    return __builtin_bswap64(word);
}

/* Leaves at least 56 bits in the window. */
INLINE void refill(Reader *reader) {
    reader->window |= load64(reader->next) >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

/* A refill makes all 64 bits of the window valid. So after at most 54 of them are dropped, the next
 * look-up need not wait for the next refill. */
INLINE size_t look_and_refill(Reader *reader) {
    size_t look = reader->window >> (64 - LOOK_BITS);
    refill(reader);
    return look;
}

INLINE void drop(Reader *reader, unsigned bits) {
    reader->window <<= bits;
    reader->count -= bits;
}

INLINE size_t position(const Reader *reader, const uint8_t *stream) {
    return (size_t)(reader->next - stream) * 8 - reader->count;
}

/* Its `bits` is 0 for a code that the table lacks. */
INLINE Code peek_code(const Reader *reader, const Table *table) {
    Code code = table->codes[reader->window >> (64 - LOOK_BITS)];
    if (__builtin_expect(code.bits, 1)) return code;
    int32_t top = (int32_t)(reader->window >> 48);
    for (int length = LOOK_BITS + 1; length <= 16; length++) {
        int32_t place = table->offset[length] + (top >> (16 - length));
        if ((uint32_t)top < table->limit[length])
            return make_code(length, table->definition[16 + place]);
    }
    return code;
}

INLINE int take_value(Reader *reader, Code code) {
    int value = extend((int)(reader->window >> (64 - code.bits)), (1 << code.size) - 1);
    drop(reader, code.bits);
    return value;
}

INLINE bool read_dc(Reader *reader, const Table *table, int *value) {
    refill(reader);
    Code code = peek_code(reader, table);
    if (!code.bits) return false;
    *value += take_value(reader, code);
    return -2048 < *value && *value < 2048;
}

/* `block` must be all zeros. Values are stored one look-up late: on machines that make a load
 * wait for the addresses of earlier stores, the look-ups would otherwise stall. */
INLINE bool read_block(Reader *reader, const Table *table, int dc, Block block) {
    size_t last = 0, first_place = 0, place = 0;
    int first_value = 0, value = dc;
    const Pair *pairs = table->pairs;
    IN_A_REGISTER(pairs);
    for (;;) {
        Pair pair;
        for (;;) { /* Two pairs are at most 52 bits. */
#pragma GCC unroll 2
            for (int turn = 0; turn < 2; turn++) {
                pair = pairs[turn ? reader->window >> (64 - LOOK_BITS) : look_and_refill(reader)];
                __asm__ volatile("" ::: "memory"); /* The stores stay after the look-up. */
                block[first_place] = first_value;
                block[place] = value;
                if (last + pair.advance >= 63) goto near_the_end;
                first_place = ZIGZAG[last + pair.first_advance];
                first_value = pair.first_value;
                last += pair.advance;
                place = ZIGZAG[last];
                value = (int)(reader->window >> (-pair.bits & 63) & pair.mask) + pair.offset;
                drop(reader, pair.bits);
            }
        }
    near_the_end:
        if (pair.advance >= END_OF_BLOCK && last + pair.first_advance < 63) {
            block[ZIGZAG[last + pair.first_advance]] = pair.first_value;
            drop(reader, pair.bits);
            return true;
        }
        /* A long code, or the block fills up within the pair: take one code alone. */
        refill(reader);
        Code code = peek_code(reader, table);
        if (!code.bits) return false;
        value = take_value(reader, code);
        last += code.advance;
        if (last > 63) return last >= END_OF_BLOCK;
        first_place = place = ZIGZAG[last];
        block[place] = value;
        if (last == 63) return true;
    }
}

/* One load of both fields spares the cycle that computing their address would take. */
INLINE Step load_step(const Step *steps, size_t look) {
    uint16_t both;
    memcpy(&both, steps + look, sizeof both);
    uint32_t wide = both;
    IN_A_REGISTER(wide);
    return (Step){wide, wide >> 8};
}

/* As `read_block`, but several codes at a look-up, since it keeps no value. */
INLINE bool pass_ac(Reader *reader, const Table *table) {
    const Step *steps = table->steps;
    IN_A_REGISTER(steps);
    for (int last = 0;;) {
        Step step;
        for (;;) { /* Two steps are at most 52 bits. */
            step = load_step(steps, look_and_refill(reader));
            if (last + step.advance >= 63) break;
            last += step.advance;
            drop(reader, step.bits);
            step = load_step(steps, reader->window >> (64 - LOOK_BITS));
            if (last + step.advance >= 63) break;
            last += step.advance;
            drop(reader, step.bits);
        }
        if (step.advance >= END_OF_BLOCK && last + step.advance < END_OF_BLOCK + 63) {
            drop(reader, step.bits);
            return true;
        }
        /* A long code, or the block fills up within the step: take one code alone. */
        refill(reader);
        Code code = peek_code(reader, table);
        if (!code.bits) return false;
        drop(reader, code.bits);
        last += code.advance;
        if (last >= 63) return last == 63 || last >= END_OF_BLOCK;
    }
}
