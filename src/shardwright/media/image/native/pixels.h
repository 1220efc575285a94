/* From coefficients to RGB. The constants and the rounding are chosen to give the very pixels
 * that libjpeg-turbo gives by default. */

typedef int32_t Lanes __attribute__((vector_size(32)));
typedef int16_t Shorts __attribute__((vector_size(32)));
typedef int16_t StoredShorts __attribute__((vector_size(32), aligned(2), may_alias));
typedef uint32_t Words __attribute__((vector_size(32)));

/* Eight inverse DCTs at once, by Loeffler, Ligtenberg and Moschytz's method, with 13-bit
 * constants. `bias` rounds the results before they lose `shift` bits. */
INLINE void inverse_dct(Lanes v[8], int bias, int shift) {
    Lanes turn = (v[2] + v[6]) * 4433;
    Lanes wide = turn + v[2] * 6270, narrow = turn - v[6] * 15137;
    Lanes sum = (v[0] + v[4]) * 8192 + bias, difference = (v[0] - v[4]) * 8192 + bias;
    Lanes even[4] = {sum + wide, difference + narrow, difference - narrow, sum - wide};

    Lanes shared = (v[1] + v[3] + v[5] + v[7]) * 9633;
    Lanes from_1_7 = (v[1] + v[7]) * -7373, from_3_5 = (v[3] + v[5]) * -20995;
    Lanes from_3_7 = shared - (v[3] + v[7]) * 16069, from_1_5 = shared - (v[1] + v[5]) * 3196;
    Lanes odd[4] = {v[1] * 12299 + from_1_7 + from_1_5, v[3] * 25172 + from_3_5 + from_3_7,
                    v[5] * 16819 + from_3_5 + from_1_5, v[7] * 2446 + from_1_7 + from_3_7};
    for (int k = 0; k < 4; k++) {
        v[k] = (even[k] + odd[k]) >> shift;
        v[7 - k] = (even[k] - odd[k]) >> shift;
    }
}

static const int BLOCK_ORDER[8] = {0, 4, 2, 6, 1, 3, 5, 7};

/* From rows whose lanes are in that order, to columns in plain order. */
INLINE void transpose(Lanes v[8]) {
    Lanes a[8], b[8];
    for (int k = 0; k < 8; k += 2) {
        a[k] = __builtin_shufflevector(v[k], v[k + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        a[k + 1] = __builtin_shufflevector(v[k], v[k + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int k = 0; k < 4; k++) {
        int from = (k & 2) * 2 + (k & 1);
        b[2 * k] = __builtin_shufflevector(a[from], a[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        b[2 * k + 1] = __builtin_shufflevector(a[from], a[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    for (int k = 0; k < 4; k++) {
        v[BLOCK_ORDER[k]] = __builtin_shufflevector(b[k], b[k + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        v[BLOCK_ORDER[k + 4]] = __builtin_shufflevector(b[k], b[k + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

#define CLAMPED(lanes) ((Words)(((lanes) & ~((lanes) >> 31)) | ((lanes) > 255)) & 255)

#define TAKE_PAIRS(block, quantisers, k) \
    (((const StoredShorts *)(block))[k] * ((const StoredShorts *)(quantisers))[k])

/* GCC compiles `memset` to `rep stos` here, which takes a third as long as the inverse DCT. */
INLINE void clear_block(Block block) {
    for (int k = 0; k < 4; k++) ((volatile StoredShorts *)block)[k] = (StoredShorts){0};
}

/* Gives the block's rows, and leaves it all zeros again. */
INLINE void take_block(Block block, const Block quantisers, Lanes v[8]) {
    for (int k = 0; k < 4; k++) {
        Words pairs = (Words)TAKE_PAIRS(block, quantisers, k);
        v[BLOCK_ORDER[2 * k]] = (Lanes)(pairs << 16) >> 16;
        v[BLOCK_ORDER[2 * k + 1]] = (Lanes)pairs >> 16;
    }
    clear_block(block);
}

/* Writes the block's 8 x 8 samples. */
INLINE void block_to_samples(Block block, const Block quantisers, uint8_t *out, size_t stride) {
    Lanes v[8];
    take_block(block, quantisers, v);
    inverse_dct(v, 1 << 10, 11);
    transpose(v);
    inverse_dct(v, (1 << 17) + (128 << 18), 18);
    Words halves[2] = {{0}, {0}};
    for (int column = 0; column < 8; column++)
        halves[column / 4] |= CLAMPED(v[column]) << (column % 4 * 8);
    Words rows[2] = {__builtin_shufflevector(halves[0], halves[1], 0, 8, 1, 9, 2, 10, 3, 11),
                     __builtin_shufflevector(halves[0], halves[1], 4, 12, 5, 13, 6, 14, 7, 15)};
    for (int row = 0; row < 8; row++) memcpy(out + row * stride, (uint8_t *)rows + 8 * row, 8);
}

/* As `inverse_dct`, but each gives the means of two or of four neighbours. */
INLINE void reduced_inverse_dct(Lanes v[8], size_t side, int bias, int shift) {
    if (side == 2) {
        Lanes even = v[0] * 32768 + bias * 4;
        Lanes odd = v[1] * 29692 - v[3] * 10426 + v[5] * 6967 - v[7] * 5906;
        v[0] = (even + odd) >> (shift + 2);
        v[1] = (even - odd) >> (shift + 2);
        return;
    }
    Lanes mean = v[0] * 16384 + bias * 2, bend = v[2] * 15137 - v[6] * 6270;
    Lanes even[2] = {mean + bend, mean - bend};
    Lanes odd[2] = {v[1] * 20995 + v[3] * 7373 - v[5] * 4926 - v[7] * 4176,
                    v[1] * 8697 - v[3] * 17799 + v[5] * 11893 - v[7] * 1730};
    for (int k = 0; k < 2; k++) {
        v[k] = (even[k] + odd[k]) >> (shift + 1);
        v[3 - k] = (even[k] - odd[k]) >> (shift + 1);
    }
}

/* As `block_to_samples`, for a `side` of 4, 2 or 1. */
INLINE void block_to_fewer_samples(Block block, const Block quantisers, size_t side,
                                   uint8_t *out, size_t stride) {
    Lanes v[8];
    take_block(block, quantisers, v);
    if (side == 1) {
        int32_t mean = (v[0][0] + 4 + (128 << 3)) >> 3;
        *out = (uint8_t)(mean < 0 ? 0 : mean > 255 ? 255 : mean);
        return;
    }
    reduced_inverse_dct(v, side, 1 << 10, 11);
    transpose(v);
    reduced_inverse_dct(v, side, (1 << 17) + (128 << 18), 18);
    Words rows = {0};
    for (int column = 0; column < 4; column++) rows |= CLAMPED(v[column]) << (column * 8);
    for (size_t row = 0; row < side; row++) {
        if (side == 4) memcpy(out + row * stride, (uint8_t *)&rows + 4 * row, 4);
        else memcpy(out + row * stride, (uint8_t *)&rows + 4 * row, 2);
    }
}

/* Doubles a row of colour samples, giving 3/4 of the weight to the nearer sample. With `far`, it
 * also blends in the row above or below. `sums` has room for `count` + 2. */
INLINE void widen(const uint8_t *restrict near, const uint8_t *restrict far, size_t count,
                  bool smooth, uint16_t *restrict sums, uint8_t *restrict out) {
    if (!smooth) {
        for (size_t x = 0; x < count; x++) out[2 * x] = out[2 * x + 1] = near[x];
        return;
    }
    const uint8_t *other = far ? far : near;
    uint16_t left_bias = far ? 8 : 4, right_bias = far ? 7 : 8;
    for (size_t x = 0; x < count; x++) sums[x + 1] = (uint16_t)(3 * near[x] + other[x]);
    sums[0] = sums[1];
    sums[count + 1] = sums[count];
    for (size_t x = 0; x < count; x++) {
        out[2 * x] = (uint8_t)((uint16_t)(3 * sums[x + 1] + sums[x] + left_bias) >> 4);
        out[2 * x + 1] = (uint8_t)((uint16_t)(3 * sums[x + 1] + sums[x + 2] + right_bias) >> 4);
    }
}

INLINE uint8_t clamp(int16_t value) {
    value = value < 0 ? 0 : value;
    return (uint8_t)(value > 255 ? 255 : value);
}

/* The whole part of each factor is added apart, so that every product is of two 16-bit numbers. */
INLINE void to_rgb(const uint8_t *restrict luma, const uint8_t *restrict blue,
                   const uint8_t *restrict red, size_t count, uint8_t *restrict out) {
    for (size_t x = 0; x < count; x++) {
        int16_t y = luma[x], cb = (int16_t)(blue[x] - 128), cr = (int16_t)(red[x] - 128);
        int16_t to_red = (int16_t)((26345 * cr + 32768) >> 16);
        int16_t to_green = (int16_t)((18734 * cr - 22554 * cb + 32768) >> 16);
        int16_t to_blue = (int16_t)((32768 - 14942 * cb) >> 16);
        out[3 * x] = clamp((int16_t)(y + cr + to_red));
        out[3 * x + 1] = clamp((int16_t)(y - cr + to_green));
        out[3 * x + 2] = clamp((int16_t)(y + 2 * cb + to_blue));
    }
}

INLINE void gray_to_rgb(const uint8_t *restrict luma, size_t count, uint8_t *restrict out) {
    for (size_t x = 0; x < count; x++) out[3 * x] = out[3 * x + 1] = out[3 * x + 2] = luma[x];
}
