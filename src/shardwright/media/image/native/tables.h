/* Look-up tables for a JPEG's Huffman codes. */

enum {
    LOOK_BITS = 10,
    LOOKS = 1 << LOOK_BITS,
    END_OF_BLOCK = 128, /* Added to an advance. */
    NO_STEP = 255,
};

typedef struct {
    uint8_t bits;    /* Of the code and the value after it; 0 for a code past the look-up. */
    uint8_t size;    /* Of the value alone. */
    uint8_t advance; /* In coefficients. */
    uint8_t unused;
} Code;

/* Two codes. Where only one fits the look-up, the first is a zero that takes no bits. */
typedef struct {
    uint8_t bits, advance; /* Of both. */
    uint8_t first_advance;
    int8_t first_value;
    uint16_t mask, offset; /* The second value is its bits, plus an offset if it is negative. */
} Pair;

/* All the codes that end within the look-up. */
typedef struct {
    uint8_t bits, advance;
} Step;

typedef struct {
    uint32_t limit[17]; /* Of the codes of each length, aligned to 16 bits. */
    int32_t offset[17]; /* From a code to the position of its symbol. */
    const uint8_t *definition; /* 16 counts, then the symbols. NULL if it was never defined. */
    bool prepared, paired;
    Code codes[LOOKS];
    Step steps[LOOKS]; /* AC only, as are the pairs. */
    Pair pairs[LOOKS];
} Table;

INLINE Code make_code(int length, int symbol) {
    int size = symbol & 15;
    int advance = size ? (symbol >> 4) + 1 : symbol == 0xF0 ? 16 : END_OF_BLOCK;
    return (Code){(uint8_t)(length + size), (uint8_t)size, (uint8_t)advance, 0};
}

/* The number that a value's bits stand for: one with a first bit of 0 is negative. */
INLINE int extend(int bits, int mask) {
    int value = bits & mask;
    return value - (mask & ((2 * value - mask - 1) >> 31));
}

/* The steps for a look-up of n bits are at 2^n in `shorter`, and build on those for fewer. */
static void prepare_steps(Table *table) {
    uint16_t shorter[2 * LOOKS]; /* Bits in the low byte, and the advance in the high one. */
    shorter[1] = 0;
    for (int width = 1; width <= LOOK_BITS; width++) {
        uint16_t *steps = shorter + (1 << width);
        for (int look = 0, count; look < 1 << width; look += count) {
            Code code = table->codes[look << (LOOK_BITS - width)];
            bool fits = code.bits && code.bits - code.size <= width;
            uint16_t first = fits ? (uint16_t)(code.bits | code.advance << 8) : 0;
            count = fits && code.bits < width ? 1 << (width - code.bits) : 1;
            const uint16_t *rest = shorter + count;
            uint16_t room = code.advance < END_OF_BLOCK ? (uint16_t)(63 - code.advance) << 8 : 0;
            for (int k = 0; k < count; k++)
                steps[look + k] = first + ((rest[k] & 0x7F00) < room ? rest[k] : 0);
        }
    }
    for (int look = LOOKS; look < 2 * LOOKS; look++)
        shorter[look] = shorter[look] ? shorter[look] : NO_STEP << 8;
    memcpy(table->steps, shorter + LOOKS, sizeof table->steps);
}

/* A Pair of one code, as a number, from the `width` bits of `look` that start with it. 0 unless
 * they hold the code and its value's first bit, which is the sign. */
INLINE uint64_t as_second(Code code, int look, int width) {
    int after_sign = width - (code.bits - code.size) - (code.size > 0);
    if (!code.bits || after_sign < 0) return 0;
    uint64_t mask = (1u << code.size) - 1, offset = look >> after_sign & 1 ? 0 : -mask;
    return code.bits | code.advance << 8 | mask << 32 | offset << 48;
}

/* Only decoding needs these. */
FOR_EACH_PROCESSOR static void prepare_pairs(Table *table) {
    if (table->paired) return;
    table->paired = true;
    uint64_t seconds[LOOKS]; /* For n bits left, at 2^n. */
    seconds[1] = 0;
    for (int left = 1; left < LOOK_BITS; left++)
        for (int k = 0; k < 1 << left; k++)
            seconds[(1 << left) + k] = as_second(table->codes[k << (LOOK_BITS - left)], k, left);
    for (int look = 0, count; look < LOOKS; look += count) {
        Code code = table->codes[look];
        int left = code.bits && code.bits < LOOK_BITS ? LOOK_BITS - code.bits : 0;
        uint8_t value = (uint8_t)extend(look >> left, (1 << code.size) - 1);
        uint64_t first = code.bits | code.advance << 8 | code.advance << 16 | (uint32_t)value << 24;
        uint64_t alone = as_second(code, look, LOOK_BITS);
        alone |= alone ? 1 << 16 : NO_STEP << 8 | NO_STEP << 16;
        bool can_pair = code.advance < END_OF_BLOCK && code.size < 8;
        count = 1 << left;
        for (int k = 0; k < count; k++) {
            uint64_t second = can_pair ? seconds[count + k] : 0;
            memcpy(table->pairs + look + k, &(uint64_t){second ? first + second : alone}, 8);
        }
    }
}

static bool prepare(Table *table, bool is_ac) {
    if (!table->definition) return false;
    if (table->prepared) return true;
    const uint8_t *symbols = table->definition + 16;
    memset(table->codes, 0, sizeof table->codes);
    uint32_t code = 0;
    int index = 0;
    for (int length = 1; length <= 16; length++, code <<= 1) {
        int count = table->definition[length - 1];
        if (code + count >= 1u << length) return false; /* No code may be all ones. */
        table->offset[length] = index - (int32_t)code;
        for (; count; count--, code++, index++) {
            if (!is_ac && symbols[index] > 11) return false;
            if (length > LOOK_BITS) continue;
            Code made = make_code(length, symbols[index]);
            Code *first = table->codes + (code << (LOOK_BITS - length));
            for (int rest = 0; rest < 1 << (LOOK_BITS - length); rest++) first[rest] = made;
        }
        table->limit[length] = code << (16 - length);
    }
    if (is_ac) prepare_steps(table);
    return table->prepared = true;
}
