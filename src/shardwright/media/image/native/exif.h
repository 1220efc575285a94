/* Finds out whether EXIF data could ask for an image to be turned. */

enum { ORIENTATION_TAG = 0x0112, TIFF_SHORT = 3, TIFF_ENTRY_SIZE = 12 };

INLINE size_t tiff_number(const uint8_t *bytes, int size, bool is_big_endian) {
    size_t number = 0;
    for (int k = 0; k < size; k++) number = number << 8 | bytes[is_big_endian ? k : size - 1 - k];
    return number;
}

/* It is false for anything unusual. The data is a TIFF file, whose first directory has the tag. */
static bool is_surely_upright(const uint8_t *tiff, size_t size) {
    if (size < 8 || (memcmp(tiff, "MM\0*", 4) && memcmp(tiff, "II*\0", 4))) return false;
    bool big = tiff[0] == 'M';
    size_t directory = tiff_number(tiff + 4, 4, big);
    if (directory > size - 2) return false;
    size_t count = tiff_number(tiff + directory, 2, big);
    if (count * TIFF_ENTRY_SIZE > size - 2 - directory) return false;
    for (const uint8_t *entry = tiff + directory + 2; count; count--, entry += TIFF_ENTRY_SIZE) {
        if (tiff_number(entry, 2, big) != ORIENTATION_TAG) continue;
        if (tiff_number(entry + 2, 2, big) != TIFF_SHORT || tiff_number(entry + 4, 4, big) != 1 ||
            tiff_number(entry + 8, 2, big) > 1)
            return false;
    }
    return true;
}
