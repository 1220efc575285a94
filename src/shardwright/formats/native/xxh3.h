// The 64-bit XXH3 hash with its default seed and secret, for one or more bytes.
// A call to the xxhash package costs several times what hashing a short row does.

static const uint8_t SECRET[192] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c\xde\xd4\x6d\xe9\x83\x90\x97\xdb"
    "\x72\x40\xa4\xa4\xb7\xb3\x67\x1f\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff\x72\x21"
    "\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c\x3c\x28\x52\xbb\x91\xc3\x00\xcb"
    "\x88\xd0\x65\x8b\x1b\x53\x2e\xa3\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46\xa9\xde\xac\xd8"
    "\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d\x8a\x51\xe0\x4b\xcd\xb4\x59\x31"
    "\xc8\x9f\x7e\xc9\xd9\x78\x73\x64\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81\xa0\xff\xfa\x13\x63\xeb"
    "\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e\x2b\x16\xbe\x58\x7d\x47\xa1\xfc"
    "\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce\x45\xcb\x3a\x8f\x95\x16\x04\x28\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";

#define PRIME32_1 0x9E3779B1u
#define PRIME32_2 0x85EBCA77u
#define PRIME32_3 0xC2B2AE3Du
#define PRIME64_1 0x9E3779B185EBCA87u
#define PRIME64_2 0xC2B2AE3D27D4EB4Fu
#define PRIME64_3 0x165667B19E3779F9u
#define PRIME64_4 0x85EBCA77C2B2AE63u
#define PRIME64_5 0x27D4EB2F165667C5u
#define PRIME_MX1 0x165667919E3779F9u
#define PRIME_MX2 0x9FB21C651E98DF25u

enum { STRIPE = 64, STRIPES_PER_BLOCK = 16 };

static inline uint64_t read32(const uint8_t *at) {
    uint32_t word;
    return memcpy(&word, at, 4), word;
}

static inline uint64_t read64(const uint8_t *at) {
    uint64_t word;
    return memcpy(&word, at, 8), word;
}

static inline uint64_t rotated(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }
static inline uint64_t shifted_in(uint64_t word, int bits) { return word ^ word >> bits; }
static inline uint64_t avalanche(uint64_t word) { return shifted_in(shifted_in(word, 37) * PRIME_MX1, 32); }
static inline uint64_t secret_pair(int at) { return read64(SECRET + at) ^ read64(SECRET + at + 8); }

static inline uint64_t folded_product(uint64_t first, uint64_t second) {
    __uint128_t product = (__uint128_t)first * second;
    return product ^ product >> 64;
}

static inline uint64_t mix16(const uint8_t *in, const uint8_t *secret) {
    return folded_product(read64(in) ^ read64(secret), read64(in + 8) ^ read64(secret + 8));
}

static uint64_t hash_up_to_16(const uint8_t *in, uint64_t size) {
    if (size > 8) {
        uint64_t low = read64(in) ^ secret_pair(24), high = read64(in + size - 8) ^ secret_pair(40);
        return avalanche(size + __builtin_bswap64(low) + high + folded_product(low, high));
    }
    if (size > 3) {
        uint64_t word = (read32(in) << 32 | read32(in + size - 4)) ^ secret_pair(8);
        word = (word ^ rotated(word, 49) ^ rotated(word, 24)) * PRIME_MX2;
        return shifted_in((word ^ ((word >> 35) + size)) * PRIME_MX2, 28);
    }
    uint64_t word = in[size - 1] | size << 8 | in[0] << 16 | (uint64_t)in[size / 2] << 24;
    word ^= read32(SECRET) ^ read32(SECRET + 4);
    return shifted_in(shifted_in(shifted_in(word, 33) * PRIME64_2, 29) * PRIME64_3, 32);
}

static inline void add_stripe(uint64_t *restrict lanes, const uint8_t *in, const uint8_t *secret) {
    for (int n = 0; n < 8; n++) {
        uint64_t keyed = read64(in + 8 * n) ^ read64(secret + 8 * n);
        lanes[n] += read64(in + 8 * (n ^ 1)) + (keyed & UINT32_MAX) * (keyed >> 32);
    }
}

// GCC's vector code for these products is slower than its scalar code.
#if defined(__GNUC__) && !defined(__clang__)
__attribute__((optimize("no-tree-vectorize")))
#endif
static uint64_t hash_over_240(const uint8_t *in, uint64_t size) {
    uint64_t lanes[8] = {PRIME32_3, PRIME64_1, PRIME64_2, PRIME64_3,
                         PRIME64_4, PRIME32_2, PRIME64_5, PRIME32_1};
    for (uint64_t stripe = 0; stripe < (size - 1) / STRIPE;) {
        add_stripe(lanes, in + STRIPE * stripe, SECRET + 8 * (stripe % STRIPES_PER_BLOCK));
        if (++stripe % STRIPES_PER_BLOCK) continue;
        for (int n = 0; n < 8; n++)
            lanes[n] = (shifted_in(lanes[n], 47) ^ read64(SECRET + 128 + 8 * n)) * PRIME32_1;
    }
    add_stripe(lanes, in + size - STRIPE, SECRET + 121);
    uint64_t sum = size * PRIME64_1;
    for (int n = 0; n < 4; n++) sum += mix16((const uint8_t *)(lanes + 2 * n), SECRET + 11 + 16 * n);
    return avalanche(sum);
}

static uint64_t xxh3(const uint8_t *in, uint64_t size) {
    if (size <= 16) return hash_up_to_16(in, size);
    if (size > 240) return hash_over_240(in, size);
    uint64_t sum = size * PRIME64_1;
    if (size <= 128) {
        for (uint64_t at = 0; 2 * at < size; at += 16)
            sum += mix16(in + at, SECRET + 2 * at) + mix16(in + size - at - 16, SECRET + 2 * at + 16);
        return avalanche(sum);
    }
    for (int at = 0; at < 128; at += 16) sum += mix16(in + at, SECRET + at);
    sum = avalanche(sum);
    for (uint64_t at = 128; at + 16 <= size; at += 16) sum += mix16(in + at, SECRET + at - 125);
    return avalanche(sum + mix16(in + size - 16, SECRET + 119));
}
