/* Decodes the blocks of a crop, at full size or at 1/2, 1/4 or 1/8 of it. */

enum { UNITS_AT_A_TIME = 16 };

typedef struct {
    size_t left, top, right, bottom;
} Box;

/* The samples of a box of units. */
typedef struct {
    Box units;
    size_t width, height;   /* Of the whole image, at this scale. */
    size_t side[3];         /* Of each component's blocks, at this scale. */
    size_t across, down;    /* Pixels for each colour sample. */
    uint8_t *plane[3];
    size_t stride[3];
    bool avx2;
} Samples;

/* `column` and `row` count from the corner of the samples. */
FOR_EACH_PROCESSOR static void transform_units(const Jpeg *jpeg, const Samples *samples,
                                               size_t column, size_t row, size_t count,
                                               Block *blocks) {
    for (; count; count--, column++) {
        for (int block = 0; block < jpeg->blocks; block++) {
            int number = jpeg->component_of[block];
            size_t x = number ? column : column * jpeg->across + (block & 1);
            size_t y = number ? row : row * jpeg->down + (block >> 1);
            size_t side = samples->side[number], stride = samples->stride[number];
            const int16_t *quantisers = jpeg->component[number].quantisers;
            uint8_t *out = samples->plane[number] + side * (y * stride + x);
            if (side == 8 && samples->avx2)
                block_to_samples_avx2(*blocks++, quantisers, out, stride);
            else if (side == 8) block_to_samples(*blocks++, quantisers, out, stride);
            else block_to_fewer_samples(*blocks++, quantisers, side, out, stride);
        }
    }
}

static bool fill_samples(const Jpeg *jpeg, const Scan *scan, const Samples *samples) {
    _Alignas(32) Block blocks[UNITS_AT_A_TIME * MOST_BLOCKS] = {{0}};
    Cursor cursor = {0};
    Box box = samples->units;
    for (size_t row = box.top; row < box.bottom; row++) {
        for (size_t column = box.left, count; column < box.right; column += count) {
            if (!seek(jpeg, scan, &cursor, row * scan->columns + column)) return false;
            count = least(least(box.right - column, cursor.stop - cursor.unit), UNITS_AT_A_TIME);
            if (!read_units(jpeg, scan, &cursor, count, blocks)) return false;
            transform_units(jpeg, samples, column - box.left, row - box.top, count, blocks);
        }
    }
    return true;
}

/* `scratch` has room for four rows of luma, and 4 bytes. */
FOR_EACH_PROCESSOR static void paint(const Jpeg *jpeg, const Samples *samples, Box box,
                                     uint8_t *scratch, uint8_t *out) {
    size_t stride = samples->stride[0], width = box.right - box.left;
    size_t left = samples->units.left * samples->side[0] * jpeg->across;
    size_t top = samples->units.top * samples->side[0] * jpeg->down;
    size_t colour_width = least(samples->stride[1], divide_up(samples->width - left, 2));
    size_t last_colour_row = divide_up(samples->height - top, 2) - 1;
    for (size_t y = box.top - top; y < box.bottom - top; y++, out += 3 * width) {
        const uint8_t *rows[3] = {samples->plane[0] + y * stride + box.left - left};
        for (int number = 1; number < jpeg->components; number++) {
            const uint8_t *plane = samples->plane[number], *far = NULL;
            const uint8_t *near = plane + (y >> (samples->down - 1)) * samples->stride[number];
            if (samples->down == 2) {
                size_t far_row = y & 1 ? least(y / 2 + 1, last_colour_row) : y / 2 - (y > 0);
                far = plane + far_row * samples->stride[number];
            }
            if (samples->across == 2) {
                uint8_t *wide = scratch + 4 + (number + 1) * stride;
                widen(near, far, colour_width, samples->side[0] > 1, (uint16_t *)scratch, wide);
                near = wide;
            }
            rows[number] = near + box.left - left;
        }
        if (jpeg->components == 1) gray_to_rgb(rows[0], width, out);
        else if (samples->avx2) to_rgb_avx2(rows[0], rows[1], rows[2], width, out);
        else to_rgb(rows[0], rows[1], rows[2], width, out);
    }
}

/* `box` is in the pixels of the image at 1/`shrink` of its size. */
static bool decode_box(Jpeg *jpeg, const Scan *scan, Box box, size_t shrink, bool portable,
                       uint8_t *out) {
    /* Where it shrinks 4:2:0, libjpeg-turbo shrinks the colour less, and has none to widen. */
    size_t side = 8 / shrink, boost = shrink > 1 ? jpeg->down : 1;
    Samples samples = {.width = divide_up(jpeg->width, shrink),
                       .height = divide_up(jpeg->height, shrink),
                       .side = {side, side * boost, side * boost},
                       .across = jpeg->across / boost,
                       .down = jpeg->down / boost,
                       .avx2 = !portable && HAS_AVX2};
    /* It does not smooth the colour of a very narrow image. */
    if (samples.width <= 4 || box.right > samples.width || box.bottom > samples.height)
        return false;
    /* Colour at half the resolution is smoothed with its neighbours, so it needs a margin. */
    size_t margin_x = 2 * (samples.across - 1), margin_y = 2 * (samples.down - 1);
    size_t unit_width = side * jpeg->across, unit_height = side * jpeg->down;
    samples.units = (Box){(box.left - least(margin_x, box.left)) / unit_width,
                          (box.top - least(margin_y, box.top)) / unit_height,
                          divide_up(least(box.right + margin_x, samples.width), unit_width),
                          divide_up(least(box.bottom + margin_y, samples.height), unit_height)};
    size_t width = unit_width * (samples.units.right - samples.units.left);
    size_t luma_size = width * unit_height * (samples.units.bottom - samples.units.top);
    size_t colour_size = luma_size / (samples.across * samples.down), scratch_size = 4 * width + 4;
    uint8_t *memory = malloc(scratch_size + luma_size + 2 * colour_size);
    if (!memory) return false;
    for (int number = 0; number < 3; number++) {
        size_t offset = number ? luma_size + (number - 1) * colour_size : 0;
        samples.plane[number] = memory + scratch_size + offset;
        samples.stride[number] = number ? width / samples.across : width;
        if (number < jpeg->components) prepare_pairs(jpeg->component[number].ac);
    }
    bool valid = fill_samples(jpeg, scan, &samples);
    if (valid) paint(jpeg, &samples, box, memory, out);
    free(memory);
    return valid;
}
