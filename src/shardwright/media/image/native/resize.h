/* Resizes RGB pixels with AVX2. On another processor it declines, and a library does the work. */

typedef struct {
    uint8_t *pixels;
    int width, height;
} Image;

typedef struct {
    double edges[4]; /* The left, top, right and bottom of the part to resize. */
    int flip, antialias;
} Resizing;

INLINE bool is_of_size(Image image, size_t bytes) {
    return image.width > 0 && image.height > 0 && image.width < 1 << 28 && image.height < 1 << 28 &&
           bytes == (uint64_t)3 * image.width * image.height;
}

#if defined(__x86_64__)
#include <math.h>

#define CAN_RESIZE (HAS_AVX2 && __builtin_cpu_supports("fma"))
#define TWICE(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

enum { SLACK = 64 }; /* Vectors may run this many bytes past the end of a row. */

/* Writes 8 pixels, of which `bytes` has 4 bytes for each. */
AVX2 INLINE void store_pixels(__m256i bytes, uint8_t *out) {
    __m256i rgb = TWICE(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    bytes = _mm256_shuffle_epi8(bytes, rgb);
    _mm_storeu_si128((__m128i *)out, _mm256_castsi256_si128(bytes));
    _mm_storeu_si128((__m128i *)(out + 12), _mm256_extracti128_si256(bytes, 1));
}

#include "antialias.h"
#include "bilinear.h"

static bool resize_image(Image in, const Resizing *how, Image out) {
    if (!CAN_RESIZE) return false;
    bool shrinks = in.width > out.width || in.height > out.height;
    return (how->antialias && shrinks ? resize_antialiased : resize_bilinear)(in, how->edges,
                                                                              how->flip, out);
}

static bool resize_whole_bicubic(Image in, Image out) {
    double edges[4] = {0, 0, in.width, in.height};
    return CAN_RESIZE && resize_with_filter(CUBIC, in, edges, false, out);
}
#else
#define CAN_RESIZE false
static bool resize_image(Image in, const Resizing *how, Image out) { return false; }
static bool resize_whole_bicubic(Image in, Image out) { return false; }
#endif
