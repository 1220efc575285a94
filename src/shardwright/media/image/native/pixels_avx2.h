/* The two costliest steps of pixels.h with AVX2's 16-bit products, which compilers do not find. */
#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define HAS_AVX2 __builtin_cpu_supports("avx2")

/* a x + b y, for each pair (x, y) of 16-bit numbers. */
AVX2 INLINE Lanes weigh(__m256i pairs, int16_t a, int16_t b) {
    Lanes weights = (Lanes){0} + (int32_t)((uint32_t)(uint16_t)b << 16 | (uint16_t)a);
    return (Lanes)_mm256_madd_epi16(pairs, (__m256i)weights);
}

AVX2 INLINE __m256i to_16_bits(Lanes a, Lanes b) {
    return _mm256_packs_epi32((__m256i)a, (__m256i)b);
}

/* `inverse_dct`, multiplied out, on inputs paired as in a Block. */
AVX2 INLINE void inverse_dct_of_pairs(const __m256i p[4], int bias, int shift, Lanes v[8]) {
    Lanes wide = weigh(p[1], 10703, 4433), narrow = weigh(p[1], 4433, -10704);
    Lanes sum = weigh(p[0], 8192, 8192) + bias, difference = weigh(p[0], 8192, -8192) + bias;
    Lanes even[4] = {sum + wide, difference + narrow, difference - narrow, sum - wide};
    Lanes odd[4] = {weigh(p[2], 11363, 9633) + weigh(p[3], 6437, 2260),
                    weigh(p[2], 9633, -2259) + weigh(p[3], -11362, -6436),
                    weigh(p[2], 6437, -11362) + weigh(p[3], 2261, 9633),
                    weigh(p[2], 2260, -6436) + weigh(p[3], 9633, -11363)};
    for (int k = 0; k < 4; k++) {
        v[k] = (even[k] + odd[k]) >> shift;
        v[7 - k] = (even[k] - odd[k]) >> shift;
    }
}

AVX2 static void block_to_samples_avx2(Block block, const Block quantisers, uint8_t *out,
                                       size_t stride) {
    __m256i pairs[4];
    Lanes v[8];
    for (int k = 0; k < 4; k++) pairs[k] = (__m256i)TAKE_PAIRS(block, quantisers, k);
    clear_block(block);
    inverse_dct_of_pairs(pairs, 1 << 10, 11, v);

    Lanes rows[4]; /* Each holds the four pairs of two rows. */
    for (int k = 0; k < 4; k++) rows[k] = (Lanes)to_16_bits(v[2 * k], v[2 * k + 1]);
    for (int k = 0; k < 2; k++) {
        __m256 a = (__m256)rows[0], b = (__m256)rows[1], c = (__m256)rows[2], d = (__m256)rows[3];
        __m256 top = k ? _mm256_shuffle_ps(a, b, 0xDD) : _mm256_shuffle_ps(a, b, 0x88);
        __m256 bottom = k ? _mm256_shuffle_ps(c, d, 0xDD) : _mm256_shuffle_ps(c, d, 0x88);
        pairs[k] = (__m256i)_mm256_permute2f128_ps(top, bottom, 0x20);
        pairs[k + 2] = (__m256i)_mm256_permute2f128_ps(top, bottom, 0x31);
    }
    inverse_dct_of_pairs(pairs, (1 << 17) + (128 << 18), 18, v);

    __m256i by_rows = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    __m256i left = _mm256_packus_epi16(to_16_bits(v[0], v[1]), to_16_bits(v[2], v[3]));
    __m256i right = _mm256_packus_epi16(to_16_bits(v[4], v[5]), to_16_bits(v[6], v[7]));
    left = _mm256_shuffle_epi8(left, by_rows);
    right = _mm256_shuffle_epi8(right, by_rows);
    __m256i done[2] = {_mm256_unpacklo_epi32(left, right), _mm256_unpackhi_epi32(left, right)};
    for (int row = 0; row < 8; row++)
        memcpy(out + row * stride, &(long long){done[row >> 1 & 1][(row & 1) + (row >> 2) * 2]}, 8);
}

/* Which pixel's `channel` goes to a byte of the output; none, if it is another channel's. */
#define PICK(byte, channel) ((byte) % 3 == (channel) ? (byte) / 3 : -1)
#define PICK4(b, c) PICK(b, c), PICK(b + 1, c), PICK(b + 2, c), PICK(b + 3, c)
#define PICK16(b, c) PICK4(b, c), PICK4(b + 4, c), PICK4(b + 8, c), PICK4(b + 12, c)
#define PICKS(b) {{PICK16(b, 0)}, {PICK16(b, 1)}, {PICK16(b, 2)}}
static const int8_t INTERLEAVE[3][3][16] = {PICKS(0), PICKS(16), PICKS(32)};

AVX2 INLINE Shorts half_of(const uint8_t *bytes, int half) {
    __m256i all = _mm256_loadu_si256((const __m256i *)bytes), zero = _mm256_setzero_si256();
    return (Shorts)(half ? _mm256_unpackhi_epi8(all, zero) : _mm256_unpacklo_epi8(all, zero));
}

/* x times `factor` / 2^15, rounded. */
AVX2 INLINE Shorts scaled(Shorts x, int16_t factor) {
    return (Shorts)_mm256_mulhrs_epi16((__m256i)x, _mm256_set1_epi16(factor));
}

AVX2 static void to_rgb_avx2(const uint8_t *luma, const uint8_t *blue, const uint8_t *red,
                             size_t count, uint8_t *out) {
    if (count < 32) {
        to_rgb(luma, blue, red, count, out);
        return;
    }
    for (size_t next = 0; next < count; next += 32) {
        size_t x = least(next, count - 32);
        __m256i halves[3][2], channels[3];
        for (int half = 0; half < 2; half++) {
            Shorts y = half_of(luma + x, half);
            Shorts cb = half_of(blue + x, half) - 128, cr = half_of(red + x, half) - 128;
            Lanes low = weigh(_mm256_unpacklo_epi16((__m256i)cb, (__m256i)cr), -22554, 18734);
            Lanes high = weigh(_mm256_unpackhi_epi16((__m256i)cb, (__m256i)cr), -22554, 18734);
            Shorts to_green = (Shorts)to_16_bits((low + 32768) >> 16, (high + 32768) >> 16);
            halves[0][half] = (__m256i)(y + cr + scaled(cr, 13173));
            halves[1][half] = (__m256i)(y - cr + to_green);
            halves[2][half] = (__m256i)(y + cb + cb + scaled(cb, -7471));
        }
        for (int c = 0; c < 3; c++) channels[c] = _mm256_packus_epi16(halves[c][0], halves[c][1]);
        for (int part = 0; part < 3; part++) {
            __m256i mixed = _mm256_setzero_si256();
            for (int c = 0; c < 3; c++) {
                __m128i picks = _mm_loadu_si128((const __m128i *)INTERLEAVE[part][c]);
                mixed |= _mm256_shuffle_epi8(channels[c], _mm256_broadcastsi128_si256(picks));
            }
            uint8_t *at = out + 3 * x + 16 * part;
            _mm256_storeu2_m128i((__m128i *)(at + 48), (__m128i *)at, mixed);
        }
    }
}

#else
#define HAS_AVX2 false
#define block_to_samples_avx2 block_to_samples
#define to_rgb_avx2 to_rgb
#endif
