/* A plain bilinear resize, with the arithmetic of OpenCV's affine warp. Unlike a warp, it blends
 * along each input row only once. */

#define FMA __attribute__((target("avx2,fma")))

/* Output `n` lies at `first + n * step` of the input. */
typedef struct {
    float first, step;
} Line;

static __attribute__((noinline)) Line make_line(double start, double stop, int outputs, bool flip) {
    double step = (stop - start) / outputs;
    return flip ? (Line){stop - (step + 1) / 2, -step} : (Line){start + (step - 1) / 2, step};
}

INLINE int clamped(int value, int low, int high) {
    return value < low ? low : value > high ? high : value;
}

/* A vector holds two output pixels, 4 apart. `offsets` count bytes. */
FMA static void blend_across(const uint8_t *row, const int *offsets, const __m256 *shares,
                             size_t vectors, __m256 *out) {
    __m256i first = TWICE(0, -1, -1, -1, 1, -1, -1, -1, 2, -1, -1, -1, -1, -1, -1, -1);
    __m256i second = TWICE(3, -1, -1, -1, 4, -1, -1, -1, 5, -1, -1, -1, -1, -1, -1, -1);
#pragma GCC unroll 4
    for (size_t k = 0; k < vectors; k++) {
        __m256i bytes = _mm256_loadu2_m128i((const __m128i *)(row + offsets[2 * k + 1]),
                                            (const __m128i *)(row + offsets[2 * k]));
        __m256 left = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, first));
        __m256 right = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, second));
        out[k] = _mm256_fmadd_ps(shares[k], right - left, left);
    }
}

FMA static void blend_down(const __m256 *upper, const __m256 *lower, float share, size_t vectors,
                           uint8_t *out) {
    for (size_t k = 0; k < vectors; k += 4, out += 24) {
        __m256i rounded[4];
        for (int n = 0; n < 4; n++)
            rounded[n] = _mm256_cvtps_epi32(
                _mm256_fmadd_ps(_mm256_set1_ps(share), lower[k + n] - upper[k + n], upper[k + n]));
        store_pixels(_mm256_packus_epi16(_mm256_packs_epi32(rounded[0], rounded[1]),
                                         _mm256_packs_epi32(rounded[2], rounded[3])), out);
    }
}

FMA static bool resize_bilinear(Image in, const double edges[4], bool flip, Image out) {
    Line across = make_line(edges[0], edges[2], out.width, flip);
    Line down = make_line(edges[1], edges[3], out.height, false);
    size_t vectors = 4 * divide_up(out.width, 8);
    size_t in_size = 3 * (size_t)in.width, size = 3 * (size_t)out.width;
    __m256 *shares = aligned_alloc(32, 3 * vectors * sizeof *shares);
    int *offsets = malloc(2 * vectors * sizeof *offsets);
    uint8_t *row = calloc(in_size + size + 2 * SLACK, 1);
    bool has_memory = shares && offsets && row;
    for (size_t half = 0; has_memory && half < 2 * vectors; half++) {
        size_t x = least(half / 8 * 8 + half % 8 / 2 + half % 2 * 4, out.width - 1);
        float place = fmaf(across.step, x, across.first), whole = floorf(place);
        offsets[half] = 3 + 3 * clamped(whole, -1, in.width - 1);
        ((__m128 *)shares)[half] = _mm_set1_ps(place - whole);
    }
    int held[2] = {-1, -1}; /* The even and the odd input row that were blended last. */
    for (int y = 0; has_memory && y < out.height; y++) {
        volatile float product = down.step * y; /* OpenCV rounds it, so it must not be fused. */
        float place = product + down.first, whole = floorf(place);
        const __m256 *blended[2];
        for (int side = 0; side < 2; side++) {
            int number = clamped((int)whole + side, 0, in.height - 1);
            __m256 *slot = shares + (1 + number % 2) * vectors;
            blended[side] = slot;
            if (held[number % 2] == number) continue;
            held[number % 2] = number;
            const uint8_t *source = in.pixels + number * in_size;
            memcpy(row, source, 3); /* The outermost pixels repeat. */
            memcpy(row + 3, source, in_size);
            memcpy(row + 3 + in_size, source + in_size - 3, 3);
            blend_across(row, offsets, shares, vectors, slot);
        }
        uint8_t *done = row + in_size + SLACK;
        blend_down(blended[0], blended[1], place - whole, vectors, done);
        memcpy(out.pixels + y * size, done, size);
    }
    free(shares);
    free(offsets);
    free(row);
    return has_memory;
}
