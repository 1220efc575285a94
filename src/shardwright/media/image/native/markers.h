/* Reads a JPEG's markers. Takes only the common kind of file: 8-bit, baseline, one scan, and
 * either gray or YCbCr at 4:4:4, 4:2:2 or 4:2:0. */

typedef struct {
    Table *dc, *ac;
    Block quantisers;
} Component;

typedef struct {
    int width, height, components, restart_interval;
    int across, down; /* Luma blocks in a unit, which is JPEG's MCU. */
    int blocks;       /* In a unit. */
    uint8_t component_of[6]; /* Each of them. */
    Component component[3];
    bool may_be_turned; /* By its EXIF tag. */
    const uint8_t *frame, *scan, *quantisers[4];
    Table dc[4], ac[4];
} Jpeg;

INLINE int load16(const uint8_t *bytes) { return bytes[0] << 8 | bytes[1]; }

static bool read_huffman_tables(Jpeg *jpeg, const uint8_t *body, int size) {
    while (size) {
        if (size < 17 || body[0] & ~0x13) return false;
        int symbols = 0;
        for (int length = 1; length <= 16; length++) symbols += body[length];
        if (symbols > 256 || symbols > size - 17) return false;
        (body[0] >> 4 ? jpeg->ac : jpeg->dc)[body[0] & 3].definition = body + 1;
        body += 17 + symbols;
        size -= 17 + symbols;
    }
    return true;
}

static bool read_quantisers(Jpeg *jpeg, const uint8_t *body, int size) {
    for (; size >= 65 && body[0] < 4; body += 65, size -= 65) jpeg->quantisers[body[0]] = body + 1;
    return size == 0;
}

static bool read_frame(Jpeg *jpeg, const uint8_t *body, int size) {
    if (jpeg->frame || size < 9 || body[0] != 8 || size != 6 + 3 * body[5]) return false;
    jpeg->frame = body;
    jpeg->height = load16(body + 1);
    jpeg->width = load16(body + 3);
    jpeg->components = body[5];
    if (body[7] != 0x11 && body[7] != 0x21 && body[7] != 0x22) return false;
    jpeg->across = jpeg->components == 1 ? 1 : body[7] >> 4;
    jpeg->down = jpeg->components == 1 ? 1 : body[7] & 15;
    jpeg->blocks = jpeg->across * jpeg->down;
    for (int number = 1; number < 3 && jpeg->components == 3; number++)
        jpeg->component_of[jpeg->blocks++] = (uint8_t)number;
    /* Other numbers for the components can mean RGB. */
    bool is_ycbcr = jpeg->components == 3 && body[6] <= 1 && body[9] == body[6] + 1 &&
                    body[12] == body[6] + 2 && body[10] == 0x11 && body[13] == 0x11;
    return (is_ycbcr || jpeg->components == 1) && jpeg->width > 0 && jpeg->height > 0 &&
           jpeg->width <= 65500 && jpeg->height <= 65500;
}

static bool read_scan(Jpeg *jpeg, const uint8_t *body, int size) {
    if (!jpeg->frame || size != 4 + 2 * jpeg->components || body[0] != jpeg->components ||
        memcmp(body + size - 3, "\0\x3F\0", 3))
        return false;
    for (int number = 0; number < jpeg->components; number++) {
        const uint8_t *in_frame = jpeg->frame + 6 + 3 * number, *in_scan = body + 1 + 2 * number;
        if (in_scan[0] != in_frame[0] || in_scan[1] & ~0x33 || in_frame[2] > 3) return false;
        Table *dc = jpeg->dc + (in_scan[1] >> 4), *ac = jpeg->ac + (in_scan[1] & 3);
        const uint8_t *quantisers = jpeg->quantisers[in_frame[2]];
        if (!quantisers || !prepare(dc, false) || !prepare(ac, true)) return false;
        Component *component = jpeg->component + number;
        component->dc = dc;
        component->ac = ac;
        for (int k = 0; k < 64; k++) component->quantisers[ZIGZAG[k]] = quantisers[k];
    }
    jpeg->scan = body + size;
    return true;
}

static bool read_header(Jpeg *jpeg, const uint8_t *at, const uint8_t *end) {
    memset(jpeg, 0, offsetof(Jpeg, dc)); /* Tables are large, and most go unused. */
    for (int number = 0; number < 4; number++) {
        memset(jpeg->dc + number, 0, offsetof(Table, codes));
        memset(jpeg->ac + number, 0, offsetof(Table, codes));
    }
    if (end - at < 2 || load16(at) != 0xFFD8) return false;
    for (at += 2; end - at >= 4 && at[0] == 0xFF;) {
        int marker = at[1], size = load16(at + 2) - 2;
        const uint8_t *body = at + 4;
        if (size < 0 || size > end - body) return false;
        bool valid;
        switch (marker) {
        case 0xDA: return read_scan(jpeg, body, size);
        case 0xC0:
        case 0xC1: valid = read_frame(jpeg, body, size); break;
        case 0xC4: valid = read_huffman_tables(jpeg, body, size); break;
        case 0xDB: valid = read_quantisers(jpeg, body, size); break;
        case 0xDD:
            if ((valid = size == 2)) jpeg->restart_interval = load16(body);
            break;
        case 0xEE: /* Adobe's segment can say that the components are not YCbCr. */
            valid = size < 12 || memcmp(body, "Adobe", 5) || body[11] == 1;
            break;
        case 0xE1:
            if (size >= 5 && !memcmp(body, "Exif", 5))
                jpeg->may_be_turned |= size < 6 || !is_surely_upright(body + 6, size - 6);
            valid = true;
            break;
        default: valid = (marker & 0xF0) == 0xE0 || marker == 0xFE;
        }
        if (!valid) return false;
        at = body + size;
    }
    return false;
}

/* Copies the scan to `stream` without its escapes and markers, and notes where each restart
 * interval starts and where the last one ends. */
static bool unescape(const uint8_t *at, const uint8_t *end, uint8_t *stream, size_t *starts,
                     size_t intervals) {
    size_t size = 0, found = 0;
    starts[0] = 0;
    for (;;) {
        const uint8_t *mark = memchr(at, 0xFF, end - at);
        if (!mark || end - mark < 2) return false;
        memcpy(stream + size, at, mark + 1 - at);
        size += mark - at + (mark[1] == 0);
        at = mark + 2;
        if (mark[1] == 0) continue;
        starts[++found] = size;
        if (found == intervals) break;
        if (mark[1] != 0xD0 + (found - 1) % 8) return false;
    }
    memset(stream + size, 0, PADDING);
    return at[-1] == 0xD9;
}
