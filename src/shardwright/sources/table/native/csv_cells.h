// Cuts a block of a CSV file into columns of text, in under half the time that Arrow's parser takes.
//
// It never rejects a file. It gives up on an empty line, a lone CR, a misplaced quote or a wrong
// number of cells, and a full parser then takes the block. It needs json_lines.h.

typedef struct {
    At start, end;  // The text is a bytes object, so `end` can be read too.
    uint8_t delimiter, quote;
    bool has_quotes;
    Py_ssize_t width, max_rows;
} Csv;

// A negative size marks a cell whose text has doubled quotes.
typedef struct {
    int32_t start, size;
} Cell;

// Returns the first delimiter, quote, CR or LF from `at` on, or the end.
static inline At find_mark(At at, At end, uint8_t delimiter, uint8_t quote) {
    for (Chunk chunk; end - at >= 16; at += 16) {
        uint64_t halves[2];
        memcpy(&chunk, at, 16);
        chunk = (Chunk)((chunk == delimiter) | (chunk == quote) | (chunk == '\n') | (chunk == '\r'));
        memcpy(halves, &chunk, 16);
        if (halves[0] | halves[1])
            return at + __builtin_ctzll(halves[0] ? halves[0] : halves[1]) / 8 + 8 * !halves[0];
    }
    while (at < end && *at != delimiter && *at != quote && *at != '\n' && *at != '\r') at++;
    return at;
}

// Takes the position of an opening quote. Returns that after the closing one, or NULL.
static At find_quoted_cell(At at, const Csv *csv, Cell *cell) {
    At first = at + 1;
    int sign = 1;
    for (at = first; (at = memchr(at, csv->quote, csv->end - at)); at += 2, sign = -1)
        if (at[1] != csv->quote) {
            *cell = (Cell){first - csv->start, sign * (at - first)};
            return at + 1;
        }
    return NULL;
}

static inline bool may_adjoin_a_quote(uint8_t code, const Csv *csv) {
    return code == csv->delimiter || code == csv->quote || code == '\n' || code == '\r';
}

// Whether the quotes come in pairs, each of which encloses a cell or adjoins another pair.
static bool has_whole_cells(const Csv *csv) {
    for (At at = csv->start; (at = memchr(at, csv->quote, csv->end - at));) {
        if (at > csv->start && !may_adjoin_a_quote(at[-1], csv)) return false;
        if (!(at = memchr(at + 1, csv->quote, csv->end - at - 1))) return false;
        if (++at < csv->end && !may_adjoin_a_quote(*at, csv)) return false;
    }
    return true;
}

// Fills `cells` a row at a time. Returns the number of rows, or 0.
static Py_ssize_t find_cells(Csv csv, Cell *cell) {
    uint8_t quote = csv.has_quotes ? csv.quote : csv.delimiter;
    Py_ssize_t rows = 0;
    for (At at = csv.start; at < csv.end; at++) {
        if (rows++ == csv.max_rows || *at == '\n' || *at == '\r') return 0;
        for (Py_ssize_t left = csv.width; left--; cell++) {
            if (csv.has_quotes && *at == quote) {
                if (!(at = find_quoted_cell(at, &csv, cell))) return 0;
            } else {
                At first = at;
                at = find_mark(at, csv.end, csv.delimiter, quote);
                *cell = (Cell){first - csv.start, at - first};
            }
            if (left && (at == csv.end || *at++ != csv.delimiter)) return 0;
        }
        if (at == csv.end) break;
        at += *at == '\r';
        if (*at != '\n') return 0;
    }
    return rows;
}

// Writes the offsets and the text of one column after another. `out` has 32 spare bytes.
static void copy_cells(Csv csv, const Cell *cells, Py_ssize_t rows, int32_t *offsets, uint8_t *out) {
    for (Py_ssize_t column = 0; column < csv.width; column++) {
        uint8_t *first = out;
        *offsets++ = 0;
        for (Py_ssize_t row = 0; row < rows; row++) {
            Cell cell = cells[row * csv.width + column];
            At at = csv.start + cell.start;
            if (cell.size < 0) {
                for (At stop = at - cell.size; at < stop; at += 1 + (*at == csv.quote)) *out++ = *at;
            } else {
                // A copy of a constant size needs no call.
                if (cell.size <= 32 && csv.end - at >= 32) memcpy(out, at, 32);
                else memcpy(out, at, cell.size);
                out += cell.size;
            }
            *offsets++ = out - first;
        }
    }
}
