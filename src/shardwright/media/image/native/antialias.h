/* Pillow's antialiased bilinear and bicubic resizes, with exactly their results. Each output pixel
 * is a weighted mean. One pass changes the width and another the height. Each rounds to bytes. */

enum {
    WEIGHT_BITS = 22,
    LOW_BITS = 11, /* A weight is split in two here, so that each part fits a 16-bit product. */
    GROUP = 4,     /* The taps that one load of 16 bytes holds. */
};

/* For each output position, the `count` inputs from `first` on, and their weights. */
typedef struct {
    int room; /* The weights of each position, of which those past its count are 0. */
    int *first, *count;
    int32_t *weights;
} Taps;

/* Each is the distance at which its weights end. */
typedef enum { TRIANGLE = 1, CUBIC = 2 } Filter;

INLINE double weight_at(Filter filter, double x) {
    if (x >= filter) return 0;
    if (filter == TRIANGLE) return 1 - x;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

static bool make_taps(Taps *taps, Filter filter, int inputs, double start, double stop, int outputs,
                      bool flip) {
    double step = (stop - start) / outputs, scale = step < 1 ? 1 : step;
    double reach = filter * scale, slope = 1 / scale;
    size_t padded = outputs + 8;
    taps->room = ((int)(2 * reach) + 2 + GROUP - 1) / GROUP * GROUP;
    taps->first = calloc(padded * (2 + taps->room), sizeof(int));
    if (!taps->first) return false;
    taps->count = taps->first + padded;
    taps->weights = taps->count + padded;
    for (int output = 0; output < outputs; output++) {
        double center = start + (output + 0.5) * step, total = 0;
        int first = (int)(center - reach + 0.5), last = (int)(center + reach + 0.5);
        size_t at = flip ? outputs - 1 - output : output;
        taps->first[at] = first = first < 0 ? 0 : first;
        taps->count[at] = (last > inputs ? inputs : last) - first;
        for (int pass = 0; pass < 2; pass++)
            for (int tap = 0; tap < taps->count[at]; tap++) {
                double weight = weight_at(filter, fabs((first + tap - center + 0.5) * slope));
                if (!pass) total += weight;
                else taps->weights[at * taps->room + tap] =
                         (weight < 0 ? -0.5 : 0.5) + weight / total * (1 << WEIGHT_BITS);
            }
    }
    return true;
}

/* These pack two weights for one product of 16-bit pairs. */
INLINE uint32_t high_parts(const int32_t two[2]) {
    return (uint16_t)(two[0] >> LOW_BITS) | (uint32_t)(two[1] >> LOW_BITS) << 16;
}

INLINE uint32_t low_parts(const int32_t two[2]) {
    uint32_t mask = (1 << LOW_BITS) - 1;
    return (two[0] & mask) | (two[1] & mask) << 16;
}

/* A vector holds two output pixels, 4 apart. Each pair of taps has a high and a low vector. */
static __m256i *spread_weights(const Taps *taps, int blocks, int groups) {
    __m256i *spread = aligned_alloc(32, (size_t)blocks * 4 * groups * GROUP * sizeof *spread);
    uint32_t *next = (uint32_t *)spread;
    for (size_t vector = 0; spread && vector < (size_t)blocks * 4; vector++)
        for (int tap = 0; tap < groups * GROUP; tap += 2, next += 16)
            for (int half = 0; half < 2; half++) {
                size_t output = vector / 4 * 8 + vector % 4 + 4 * half;
                const int32_t *two = taps->weights + output * taps->room + tap;
                for (int lane = 4 * half; lane < 4 * half + 4; lane++) {
                    next[lane] = high_parts(two);
                    next[lane + 8] = low_parts(two);
                }
            }
    return spread;
}

/* Rounds four vectors of sums to bytes, within each half. */
AVX2 static inline __m256i to_bytes(__m256i sums[4]) {
    for (int k = 0; k < 4; k++) sums[k] = _mm256_srai_epi32(sums[k], WEIGHT_BITS - 1);
    __m256i zero = _mm256_setzero_si256();
    return _mm256_packus_epi16(_mm256_avg_epu16(_mm256_packus_epi32(sums[0], sums[1]), zero),
                               _mm256_avg_epu16(_mm256_packus_epi32(sums[2], sums[3]), zero));
}

/* Writes `blocks` of 8 pixels. */
AVX2 static inline __attribute__((always_inline)) void resize_row_in_groups(
    const uint8_t *row, const int *first, const __m256i *weights, int blocks, int groups,
    uint8_t *out) {
    __m256i early = TWICE(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
    __m256i late = TWICE(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1);
    for (; blocks; blocks--, first += 8, out += 24) {
        __m256i sums[4];
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) {
            const uint8_t *one = row + 3 * (size_t)first[k], *two = row + 3 * (size_t)first[k + 4];
            __m256i high = _mm256_setzero_si256(), low = high;
            for (int group = 0; group < groups; group++, weights += GROUP) {
                __m256i bytes = _mm256_loadu2_m128i((const __m128i *)(two + 3 * GROUP * group),
                                                    (const __m128i *)(one + 3 * GROUP * group));
                for (int pair = 0; pair < 2; pair++) {
                    __m256i pixels = _mm256_shuffle_epi8(bytes, pair ? late : early);
                    high = _mm256_add_epi32(high, _mm256_madd_epi16(pixels, weights[2 * pair]));
                    low = _mm256_add_epi32(low, _mm256_madd_epi16(pixels, weights[2 * pair + 1]));
                }
            }
            sums[k] = _mm256_add_epi32(_mm256_slli_epi32(high, LOW_BITS), low);
        }
        store_pixels(to_bytes(sums), out);
    }
}

AVX2 static void resize_row(const uint8_t *row, const int *first, const __m256i *weights,
                            int blocks, int groups, uint8_t *out) {
    /* A constant lets the compiler unroll the commonest cases. */
    if (groups == 1) resize_row_in_groups(row, first, weights, blocks, 1, out);
    else if (groups == 2) resize_row_in_groups(row, first, weights, blocks, 2, out);
    else resize_row_in_groups(row, first, weights, blocks, groups, out);
}

/* Writes the weighted mean of `count` rows. */
AVX2 static inline void blend_rows(const uint8_t *rows, size_t stride, const int32_t *weights,
                                   int count, size_t size, uint8_t *out) {
    __m256i zero = _mm256_setzero_si256();
    for (size_t x = 0; x < size; x += 32) {
        __m256i highs[4] = {{0}}, lows[4] = {{0}};
        for (int tap = 0; tap < count; tap += 2) { /* A weight past the count is 0. */
            const uint8_t *first = rows + tap * stride + x;
            __m256i one = _mm256_loadu_si256((const __m256i *)first);
            __m256i two = _mm256_loadu_si256((const __m256i *)(first + (tap + 1 < count) * stride));
            __m256i high = _mm256_set1_epi32(high_parts(weights + tap));
            __m256i low = _mm256_set1_epi32(low_parts(weights + tap));
#pragma GCC unroll 4
            for (int k = 0; k < 4; k++) {
                __m256i both = k < 2 ? _mm256_unpacklo_epi8(one, two) : _mm256_unpackhi_epi8(one, two);
                both = k % 2 ? _mm256_unpackhi_epi8(both, zero) : _mm256_unpacklo_epi8(both, zero);
                highs[k] = _mm256_add_epi32(highs[k], _mm256_madd_epi16(both, high));
                lows[k] = _mm256_add_epi32(lows[k], _mm256_madd_epi16(both, low));
            }
        }
        for (int k = 0; k < 4; k++)
            lows[k] = _mm256_add_epi32(_mm256_slli_epi32(highs[k], LOW_BITS), lows[k]);
        _mm256_storeu_si256((__m256i *)(out + x), to_bytes(lows));
    }
}

AVX2 static bool apply_taps(Image in, const Taps *across, const Taps *down, Image out) {
    int blocks = (out.width + 7) / 8, groups = 1;
    for (int x = 0; x < out.width; x++)
        while (across->count[x] > groups * GROUP) groups++;
    /* The order of the passes affects the rounding. This is the order that Pillow 13 takes. */
    bool height_first = in.height > out.height && in.height - out.height > 2 * (in.width - out.width);
    size_t in_size = 3 * (size_t)in.width, size = 3 * (size_t)out.width;
    size_t stride = (height_first ? in_size : size) + SLACK, row_size = in_size + 3 * across->room;
    __m256i *weights = spread_weights(across, blocks, groups);
    uint8_t *rows = malloc(stride * in.height), *row = calloc(row_size + size + 2 * SLACK, 1);
    bool has_memory = weights && rows && row;
    for (int y = 0; has_memory && y < in.height; y++) {
        memcpy(height_first ? rows + y * stride : row, in.pixels + y * in_size, in_size);
        if (!height_first) resize_row(row, across->first, weights, blocks, groups, rows + y * stride);
    }
    for (size_t y = 0; has_memory && y < (size_t)out.height; y++) {
        uint8_t *done = row + row_size + SLACK;
        blend_rows(rows + down->first[y] * stride, stride, down->weights + y * down->room,
                   down->count[y], stride - SLACK, height_first ? row : done);
        if (height_first) resize_row(row, across->first, weights, blocks, groups, done);
        memcpy(out.pixels + y * size, done, size);
    }
    free(weights);
    free(rows);
    free(row);
    return has_memory;
}

static bool resize_with_filter(Filter filter, Image in, const double edges[4], bool flip, Image out) {
    Taps across = {0}, down = {0};
    bool done = make_taps(&across, filter, in.width, edges[0], edges[2], out.width, flip) &&
                make_taps(&down, filter, in.height, edges[1], edges[3], out.height, false) &&
                apply_taps(in, &across, &down, out);
    free(across.first);
    free(down.first);
    return done;
}

static bool resize_antialiased(Image in, const double edges[4], bool flip, Image out) {
    return resize_with_filter(TRIANGLE, in, edges, flip, out);
}
