/* Walks a scan by units, which are JPEG's MCUs. */

enum { MOST_BLOCKS = 6 }; /* In a unit. */

typedef struct {
    size_t columns, units, interval; /* In units. */
    const uint8_t *stream;
    const size_t *starts; /* Of each restart interval in the stream, and the end of the last. */
} Scan;

typedef struct {
    Reader reader;
    size_t unit, stop; /* The next unit, and the first one past this restart interval. */
    size_t end;        /* The bit at which the interval ends. */
    int dc[3];
} Cursor;

/* Reads `count` units of one interval into `blocks`, which must be all zeros. Without `keep`,
 * it skips them. */
INLINE bool take_units(const Jpeg *jpeg, const Scan *scan, Cursor *cursor, size_t count,
                       Block *blocks, bool keep) {
    Reader reader = cursor->reader;
    for (size_t unit = 0; unit < count; unit++) {
        for (int block = 0; block < jpeg->blocks; block++) {
            int number = jpeg->component_of[block];
            const Component *component = jpeg->component + number;
            int *dc = cursor->dc + number;
            if (!read_dc(&reader, component->dc, dc)) return false;
            if (keep ? !read_block(&reader, component->ac, *dc, *blocks++)
                     : !pass_ac(&reader, component->ac))
                return false;
            if (position(&reader, scan->stream) > cursor->end) return false;
        }
    }
    cursor->reader = reader;
    cursor->unit += count;
    return cursor->unit < cursor->stop || cursor->end - position(&reader, scan->stream) < 8;
}

/* Each is a function of its own, so that the reader stays in registers. */
FOR_EACH_PROCESSOR static bool read_units(const Jpeg *jpeg, const Scan *scan, Cursor *cursor,
                                          size_t count, Block *blocks) {
    return take_units(jpeg, scan, cursor, count, blocks, true);
}

FOR_EACH_PROCESSOR static bool pass_units(const Jpeg *jpeg, const Scan *scan, Cursor *cursor,
                                          size_t count) {
    return take_units(jpeg, scan, cursor, count, NULL, false);
}

/* Moves on to `unit`, by way of the last restart marker before it. A cursor starts as zeros. */
INLINE bool seek(const Jpeg *jpeg, const Scan *scan, Cursor *cursor, size_t unit) {
    if (unit >= cursor->stop) {
        size_t number = unit / scan->interval, first = number * scan->interval;
        *cursor = (Cursor){.reader = {scan->stream + scan->starts[number], 0, 0},
                           .unit = first,
                           .stop = least(first + scan->interval, scan->units),
                           .end = 8 * scan->starts[number + 1]};
    }
    return unit == cursor->unit || pass_units(jpeg, scan, cursor, unit - cursor->unit);
}

static bool check_scan(const Jpeg *jpeg, const Scan *scan) {
    for (Cursor cursor = {0}; cursor.unit < scan->units;)
        if (!seek(jpeg, scan, &cursor, cursor.unit) ||
            !pass_units(jpeg, scan, &cursor, cursor.stop - cursor.unit))
            return false;
    return true;
}
