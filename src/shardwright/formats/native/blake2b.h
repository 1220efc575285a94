// The BLAKE2b hash of RFC 7693, with a digest of 8 bytes, a salt of 16 and no key.
// It hashes several texts at once, each in a lane of a vector.

enum { BLAKE_BLOCK = 128, LANES = 4 };
typedef uint64_t Lanes __attribute__((vector_size(8 * LANES)));

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define FOR_EACH_PROCESSOR \
    __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif
#define ROTATED_RIGHT(words, bits) ((words) >> (bits) | (words) << (64 - (bits)))

static const uint64_t BLAKE_START[8] = {
    0x6A09E667F3BCC908u, 0xBB67AE8584CAA73Bu, 0x3C6EF372FE94F82Bu, 0xA54FF53A5F1D36F1u,
    0x510E527FADE682D1u, 0x9B05688C2B3E6C1Fu, 0x1F83D9ABFB41BD6Bu, 0x5BE0CD19137E2179u,
};

// The order in which each round takes the words of a block, with a hex digit for each.
static const uint64_t BLAKE_ORDERS[10] = {
    0x0123456789ABCDEFu, 0xEA489FD61C02B753u, 0xB8C052FDAE367194u, 0x7931DCBE265A40F8u,
    0x905724AFE1BC683Du, 0x2C6A0B834D75FE19u, 0xC51FED4A0763928Bu, 0xDB7EC13950F4862Au,
    0x6FE9B308C2D714A5u, 0xA2847615FB9E3CD0u,
};

typedef struct {
    Lanes words[16];
    Lanes end;      // The number of bytes up to the end of this block, or of the text.
    Lanes is_last;  // All of a lane's bits are equal.
} BlakeBlock;

FOR_EACH_PROCESSOR static void blake_compress(Lanes *state, const BlakeBlock *block) {
    Lanes v[16];
    for (int n = 0; n < 8; n++) v[n] = state[n], v[8 + n] = (Lanes){0} + BLAKE_START[n];
    v[12] ^= block->end;
    v[14] ^= block->is_last;
    // Once these are unrolled, every index is a constant, and `v` stays in registers.
#pragma GCC unroll 12
    for (int round = 0; round < 12; round++) {
#pragma GCC unroll 16
        for (int step = 0; step < 16; step++) {
            // Two steps mix each column of the 4 x 4 words, and then each diagonal.
            int a = step / 2 % 4, slant = step / 8, is_second = step % 2;
            int b = 4 + (a + slant) % 4, c = 8 + (a + 2 * slant) % 4, d = 12 + (a + 3 * slant) % 4;
            v[a] += v[b] + block->words[BLAKE_ORDERS[round % 10] >> (60 - 4 * step) & 15];
            v[d] = is_second ? ROTATED_RIGHT(v[d] ^ v[a], 16) : ROTATED_RIGHT(v[d] ^ v[a], 32);
            v[c] += v[d];
            v[b] = is_second ? ROTATED_RIGHT(v[b] ^ v[c], 63) : ROTATED_RIGHT(v[b] ^ v[c], 24);
        }
    }
    for (int n = 0; n < 8; n++) state[n] ^= v[n] ^ v[8 + n];
}

// Text n lies between bounds[n] and bounds[n + 1]. Each digest is a little-endian number.
static void blake2b(uint8_t *const *bounds, const uint8_t *salt, uint64_t *digests) {
    // The first word holds a depth and a fanout of 1, and the size of the digest.
    uint64_t parameters[8] = {0x01010008};
    memcpy(parameters + 4, salt, 16);
    Lanes state[8];
    for (int n = 0; n < 8; n++) state[n] = (Lanes){0} + (BLAKE_START[n] ^ parameters[n]);
    BlakeBlock block;
    for (int64_t done = 0, unfinished = LANES; unfinished; done += BLAKE_BLOCK) {
        for (int lane = 0; lane < LANES; lane++) {
            int64_t left = bounds[lane + 1] - bounds[lane] - done;
            int64_t size = left < 0 ? 0 : left < BLAKE_BLOCK ? left : BLAKE_BLOCK;
            uint64_t words[16] = {0};
            if (size) memcpy(words, bounds[lane] + done, size);
            for (int n = 0; n < 16; n++) block.words[n][lane] = words[n];
            block.end[lane] = done + size;
            block.is_last[lane] = -(uint64_t)(left <= BLAKE_BLOCK && (size || !done));
        }
        blake_compress(state, &block);
        for (int lane = 0; lane < LANES; lane++)
            if (block.is_last[lane]) digests[lane] = state[0][lane], unfinished--;
    }
}
