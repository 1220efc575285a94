/* Checks and decodes plain PNGs: of 8 or 16 bits, not interlaced, with no transparent color and no
 * animation. It verifies the checksum of every chunk, and declines a chunk that it does not know.
 */

enum { PNG_GRAY = 0, PNG_RGB = 2, PNG_PALETTE = 3, PNG_RGBA = 6, MOST_PNG_PIXELS = 178000000 };

typedef struct {
    size_t width, height;
    int color, channels, sample_size;
    const uint8_t *palette;
    size_t palette_colors;
    const uint8_t *first_data; /* The first of the consecutive IDAT chunks. */
    size_t data_size;          /* Of their contents together. */
    bool has_exif;
} Png;

static uint32_t crc_tables[8][256];

static void make_crc_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 64; bit++) {
            crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
            if (bit % 8 == 7) crc_tables[bit / 8][byte] = crc;
        }
    }
}

static uint32_t chunk_checksum(const uint8_t *data, size_t size) {
    uint32_t crc = 0xFFFFFFFF;
    for (uint64_t word; size >= 8; size -= 8, data += 8) {
        memcpy(&word, data, 8);
        word ^= crc;
        crc = 0;
        for (int n = 0; n < 8; n++) crc ^= crc_tables[7 - n][word >> 8 * n & 255];
    }
    while (size--) crc = crc >> 8 ^ crc_tables[0][(crc ^ *data++) & 255];
    return ~crc;
}

INLINE bool is_png(const uint8_t *data, size_t size) {
    return size >= 8 && !memcmp(data, "\x89PNG\r\n\x1a\n", 8);
}

INLINE bool is_chunk(const uint8_t *chunk, const char *kind) { return !memcmp(chunk + 4, kind, 4); }

/* Whether it changes no pixel, and no decoder would refuse it. */
static bool is_harmless_chunk(const uint8_t *chunk, size_t size) {
    static const struct {
        char kind[5];
        size_t size; /* It is 0 if any size will do. */
    } known[] = {{"tEXt"}, {"zTXt"},    {"iTXt"},    {"iCCP"},    {"eXIf"},     {"bKGD"},
                 {"sBIT"}, {"pHYs", 9}, {"gAMA", 4}, {"sRGB", 1}, {"cHRM", 32}, {"tIME", 7}};
    for (size_t n = 0; n < sizeof known / sizeof *known; n++)
        if (is_chunk(chunk, known[n].kind)) return !known[n].size || known[n].size == size;
    return false;
}

static bool read_png_header(Png *png, const uint8_t *header) {
    int bits = header[8], color = header[9];
    *png = (Png){big_endian_32(header), big_endian_32(header + 4), color, .sample_size = bits / 8};
    png->channels = color == PNG_RGB ? 3 : color == PNG_RGBA ? 4 : 1;
    return png->width && png->height && (uint64_t)png->width * png->height <= MOST_PNG_PIXELS &&
           (bits == 8 || (bits == 16 && color != PNG_PALETTE)) &&
           (png->channels > 1 || color == PNG_GRAY || color == PNG_PALETTE) &&
           !(header[10] | header[11] | header[12]);
}

static bool open_png(Png *png, const uint8_t *data, size_t file_size) {
    if (!is_png(data, file_size)) return false;
    const uint8_t *first = data + 8, *end = data + file_size, *after_data = NULL;
    for (const uint8_t *chunk = first, *next; end - chunk >= 12; chunk = next) {
        size_t size = big_endian_32(chunk);
        if (size > (size_t)(end - chunk - 12)) return false;
        next = chunk + 12 + size;
        if (chunk_checksum(chunk + 4, size + 4) != big_endian_32(next - 4)) return false;
        if (chunk == first) {
            if (!is_chunk(chunk, "IHDR") || size != 13 || !read_png_header(png, chunk + 8))
                return false;
        } else if (is_chunk(chunk, "IDAT")) {
            if (!after_data) png->first_data = chunk;
            else if (chunk != after_data) return false;
            png->data_size += size;
            after_data = next;
        } else if (is_chunk(chunk, "PLTE")) {
            if (png->color != PNG_PALETTE || png->palette || after_data || size % 3 || size > 768)
                return false;
            png->palette = chunk + 8;
            png->palette_colors = size / 3;
        } else if (is_chunk(chunk, "IEND")) {
            return !size && after_data && (png->color != PNG_PALETTE || png->palette_colors);
        } else if (is_harmless_chunk(chunk, size)) {
            png->has_exif |= is_chunk(chunk, "eXIf");
        } else {
            return false;
        }
    }
    return false;
}

INLINE size_t png_row_size(const Png *png) { return png->width * png->channels * png->sample_size; }

/* Returns the filtered rows, each after the number of its filter, or NULL. The caller frees them. */
static uint8_t *inflate_png(const Png *png) {
    enum { MOST_EXPANSION = 1032, LAST_FILTER = 4 };
    size_t stride = 1 + png_row_size(png), size = stride * png->height;
    if (size / MOST_EXPANSION > png->data_size) return NULL;
    uint8_t *rows = malloc(size + png->data_size + 2 * INFLATE_SLACK);
    if (!rows) return NULL;
    uint8_t *stream = rows + size + INFLATE_SLACK, *end = stream;
    for (const uint8_t *chunk = png->first_data; is_chunk(chunk, "IDAT");) {
        size_t piece = big_endian_32(chunk);
        memcpy(end, chunk + 8, piece);
        end += piece;
        chunk += 12 + piece;
    }
    memset(end, 0, INFLATE_SLACK);
    bool valid = inflate_exactly(stream, png->data_size, rows, size);
    for (size_t y = 0; valid && y < png->height; y++) valid = rows[y * stride] <= LAST_FILTER;
    if (valid) return rows;
    free(rows);
    return NULL;
}

/* A pixel depends on the one before it, so a vector holds only the bytes of one pixel. */
typedef uint8_t PixelBytes __attribute__((vector_size(16)));
typedef int16_t PixelLanes __attribute__((vector_size(16)));

INLINE PixelLanes load_pixel(const uint8_t *bytes) {
    typedef uint64_t Halves __attribute__((vector_size(16)));
    uint64_t word;
    memcpy(&word, bytes, 8);
    return (PixelLanes)__builtin_shufflevector((PixelBytes)(Halves){word}, (PixelBytes){0}, 0, 16, 1,
                                               17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

INLINE void store_pixel(PixelLanes lanes, uint8_t *out) {
    PixelBytes bytes = (PixelBytes)lanes;
    bytes = __builtin_shufflevector(bytes, bytes, 0, 2, 4, 6, 8, 10, 12, 14, 0, 2, 4, 6, 8, 10, 12, 14);
    memcpy(out, &bytes, 8);
}

INLINE PixelLanes magnitude(PixelLanes lanes) {
    for (int n = 0; n < 8; n++) lanes[n] = abs(lanes[n]);
    return lanes;
}

INLINE PixelLanes choose_lanes(PixelLanes condition, PixelLanes yes, PixelLanes no) {
    return (condition & yes) | (~condition & no);
}

/* It reads and writes up to 7 bytes past the end of each row. */
FOR_EACH_PROCESSOR static void unfilter_row(int filter, const uint8_t *in, const uint8_t *above,
                                            size_t size, size_t step, uint8_t *restrict out) {
    enum { NONE, SUB, UP, AVERAGE, PAETH };
    PixelLanes left = {0}, corner = {0};
    if (filter == NONE) memcpy(out, in, size);
    for (size_t x = 0; filter == UP && x < size; x++) out[x] = in[x] + above[x];
    for (size_t x = 0; filter == SUB && x < size; x += step)
        store_pixel(left += load_pixel(in + x), out + x);
    for (size_t x = 0; filter == AVERAGE && x < size; x += step) {
        left = (load_pixel(in + x) + ((left + load_pixel(above + x)) >> 1)) & 255;
        store_pixel(left, out + x);
    }
    for (size_t x = 0; filter == PAETH && x < size; x += step) {
        PixelLanes up = load_pixel(above + x), across = up - corner, down = left - corner;
        PixelLanes to_left = magnitude(across), to_up = magnitude(down);
        PixelLanes to_corner = magnitude(across + down);
        PixelLanes other = choose_lanes(to_up > to_corner, corner, up);
        left = choose_lanes((to_left > to_up) | (to_left > to_corner), other, left);
        left = (left + load_pixel(in + x)) & 255;
        corner = up;
        store_pixel(left, out + x);
    }
}

/* Writes `width` pixels with `channels` each. With one channel, a palette gives its indexes. */
static bool convert_row(const Png *png, const uint8_t *in, size_t width, int channels,
                        uint8_t *restrict out) {
    if (png->sample_size == 2) {
        for (size_t n = 0; n < 2 * width * channels; n += 2) out[n] = in[n + 1], out[n + 1] = in[n];
    } else if (png->channels == channels) {
        memcpy(out, in, width * channels);
    } else if (png->color == PNG_GRAY) {
        gray_to_rgb(in, width, out);
    } else {
        for (size_t x = 0; x < width; x++) {
            if (in[x] >= png->palette_colors) return false;
            memcpy(out + 3 * x, png->palette + 3 * in[x], 3);
        }
    }
    return true;
}

/* Fills `out` with the pixels in `box`, in their stored type or, from one channel, as 8-bit RGB. */
static bool decode_png(const uint8_t *data, size_t size, const Box *box, bool is_whole,
                       int channels, int sample_size, uint8_t *out) {
    Png png;
    if (!open_png(&png, data, size) || png.sample_size != sample_size ||
        (png.channels != channels && !(png.channels == 1 && channels == 3 && sample_size == 1)) ||
        box->right > png.width || box->bottom > png.height ||
        (is_whole && (box->right != png.width || box->bottom != png.height)))
        return false;
    size_t step = png.channels * sample_size, stride = 1 + png_row_size(&png);
    size_t width = box->right - box->left, room = stride + INFLATE_SLACK;
    uint8_t *filtered = inflate_png(&png), *pair = calloc(2, room);
    bool valid = filtered && pair;
    for (size_t y = 0; valid && y < box->bottom; y++) {
        uint8_t *in = filtered + y * stride, *row = pair + y % 2 * room;
        unfilter_row(*in, in + 1, pair + (y + 1) % 2 * room, box->right * step, step, row);
        if (y < box->top) continue;
        valid = convert_row(&png, row + box->left * step, width, channels, out);
        out += width * channels * sample_size;
    }
    free(filtered);
    free(pair);
    return valid;
}

/* Whether it is whole, has no EXIF, and is 8-bit gray, RGB or a palette. */
static bool check_png(const Png *png, bool check_pixels) {
    if (png->sample_size != 1 || png->color == PNG_RGBA || png->has_exif) return false;
    if (!check_pixels) return true;
    uint8_t *rows = inflate_png(png);
    bool valid = rows;
    free(rows);
    return valid;
}
