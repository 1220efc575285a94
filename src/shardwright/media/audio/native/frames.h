// Parses the headers and the frames of a FLAC file. A frame has one subframe for each channel, and
// a subframe predicts each sample from those before it and stores the residual as a Rice code.

// LANES subframes are decoded together, so a subframe's values lie LANES apart.
enum { MAX_ORDER = 32, LANES = 8 };
enum { LEFT_SIDE = 8, SIDE_RIGHT, MID_SIDE };  // A lower layout has independent channels.

typedef struct {
    uint32_t rate, channels, depth, block;  // Each frame but the last has `block` samples.
    uint64_t samples;
} Stream;

typedef struct {
    uint64_t start, number;  // `start` counts bytes.
    uint32_t block, layout;
} Frame;

typedef struct {
    uint32_t order, shift, wasted;
    int32_t weights[MAX_ORDER];  // The first is for the latest sample.
} Predictor;

// The functions that take `values` only skip the codes if that is NULL.

INLINE int32_t unfold(uint32_t folded) { return (folded >> 1) ^ -(folded & 1); }

INLINE bool read_rice_codes(Reader *in, uint32_t count, int low_bits, int32_t *values) {
    for (size_t done = 0; done < count;) {
        if (done + 4 <= count && low_bits <= 12) {
            uint64_t word = peek(in);
            int used = 0;
            for (int code = 0; code < 4; code++) {
                int zeros = __builtin_clzll(word | 1), length = zeros + 1 + low_bits;
                uint32_t low_and_one = word >> (-length & 63);
                if (values)
                    values[(done + code) * LANES] = unfold(low_and_one + ((zeros - 1u) << low_bits));
                word = word << (low_bits + 1) << zeros;
                used += length;
            }
            if (__builtin_expect(used <= WINDOW, 1)) {
                in->bit += used;
                done += 4;
                continue;
            }
        }
        uint64_t high = take_unary(in);
        if (high >> (31 - low_bits) || is_past_the_end(in)) return false;
        uint32_t low = low_bits ? take(in, low_bits) : 0;
        if (values) values[done * LANES] = unfold(high << low_bits | low);
        done++;
    }
    return true;
}

INLINE void read_plain(Reader *in, uint64_t count, int depth, int32_t *values) {
    if (!values) in->bit += count * depth;
    else for (size_t at = 0; at < count; at++) values[at * LANES] = take_signed(in, depth);
}

INLINE bool read_residual(Reader *in, uint32_t block, uint32_t order, int32_t *values, bool keep) {
    int method = take(in, 2), halvings = take(in, 4), width = 4 + method;
    uint32_t length = block >> halvings;
    if (method > 1 || length << halvings != block || length < order) return false;
    for (uint32_t first = order, stop = length; first < block; first = stop, stop += length) {
        int32_t *part = keep ? values + first * LANES : NULL;
        if (keep && !part) __builtin_unreachable();  // This takes the tests out of the loops.
        int low_bits = take(in, width);
        if (low_bits == (1 << width) - 1) read_plain(in, stop - first, take(in, 5), part);
        else if (!read_rice_codes(in, stop - first, low_bits, part)) return false;
    }
    return true;
}

// Leaves in `values` the first `order` samples, and then the residuals.
INLINE bool read_subframe(Reader *in, uint32_t block, uint32_t depth, Predictor *predictor,
                          int32_t *values) {
    static const int32_t fixed[5][4] = {{0}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
    uint32_t kind = take(in, 7);
    uint64_t wasted = take(in, 1) ? take_unary(in) + 1 : 0;
    if (wasted >= depth) return false;
    depth -= wasted;
    *predictor = (Predictor){.wasted = wasted};
    if (kind <= 1) {  // Constant, or verbatim.
        read_plain(in, kind ? block : 1, depth, values);
        for (size_t at = 1; values && !kind && at < block; at++) values[at * LANES] = values[0];
        return true;
    }
    bool is_fixed = kind >= 8 && kind <= 12;
    if (!is_fixed && (kind < 32 || kind > 63)) return false;
    uint32_t order = predictor->order = is_fixed ? kind - 8 : kind - 31;
    if (order >= block) return false;
    read_plain(in, order, depth, values);
    if (is_fixed) {
        memcpy(predictor->weights, fixed[order], sizeof fixed[order]);
    } else {
        uint32_t precision = take(in, 4) + 1;
        predictor->shift = take(in, 5);
        if (precision == 16 || predictor->shift > 15) return false;
        for (uint32_t at = 0; at < order; at++) predictor->weights[at] = take_signed(in, precision);
    }
    return values ? read_residual(in, block, order, values, true)
                  : read_residual(in, block, order, NULL, false);
}

// A frame's number is coded as a character is in UTF-8.
INLINE bool read_number(Reader *in, uint64_t *number) {
    int ones = __builtin_clzll(~peek(in) | 1);
    if (ones == 1 || ones > 6) return false;
    *number = take(in, 8) & 0x7F >> ones;
    for (int byte = 1; byte < ones; byte++) {
        if (take(in, 2) != 2) return false;
        *number = *number << 6 | take(in, 6);
    }
    return true;
}

// Only frames of a fixed size are taken, as encoders write.
INLINE bool read_frame_header(Reader *in, const Stream *stream, Frame *frame) {
    static const uint32_t rates[12] = {0,     88200, 176400, 192000, 8000,  16000,
                                       22050, 24000, 32000,  44100,  48000, 96000};
    static const uint32_t depths[8] = {0, 8, 12, 1, 16, 20, 24, 32};
    uint64_t start = in->bit >> 3;
    if (take(in, 16) != 0xFFF8) return false;
    uint32_t size_code = take(in, 4), rate_code = take(in, 4), layout = take(in, 4);
    uint32_t depth = depths[take(in, 3)];
    if (take(in, 1) || !size_code || rate_code == 15 || layout > 10) return false;
    if (!read_number(in, &frame->number)) return false;
    uint32_t block = size_code == 1   ? 192
                     : size_code <= 5 ? 144u << size_code
                     : size_code <= 7 ? take(in, 8 * (size_code - 5)) + 1
                                      : 1u << size_code;
    uint32_t rate = rate_code < 12    ? rates[rate_code]
                    : rate_code == 12 ? take(in, 8) * 1000
                                      : take(in, 16) * (rate_code == 14 ? 10 : 1);
    in->bit += 8;
    if (is_past_the_end(in) || crc8(in->data + start, (in->bit >> 3) - start)) return false;
    if ((rate_code && rate != stream->rate) || (depth && depth != stream->depth)) return false;
    if ((layout < LEFT_SIDE ? layout + 1 : 2) != stream->channels) return false;
    *frame = (Frame){start, frame->number, block, layout};
    uint64_t first = frame->number * stream->block;
    return first < stream->samples && block == least(stream->block, stream->samples - first);
}

// Reads the frame that must come next. `predictors` and `values` have a lane for each channel.
INLINE bool read_frame(Reader *in, const Stream *stream, uint64_t number, Frame *frame,
                       Predictor *predictors, int32_t *values) {
    if (!read_frame_header(in, stream, frame) || frame->number != number) return false;
    for (uint32_t channel = 0; channel < stream->channels; channel++) {
        bool is_side = frame->layout >= LEFT_SIDE && channel == (frame->layout != SIDE_RIGHT);
        if (!read_subframe(in, frame->block, stream->depth + is_side, predictors + channel,
                           values ? values + channel : NULL))
            return false;
    }
    if (in->bit & 7 && take(in, 8 - (in->bit & 7))) return false;
    in->bit += 16;
    return !is_past_the_end(in) && !crc16(in->data + frame->start, (in->bit >> 3) - frame->start);
}

// Leaves `in` at the first frame.
INLINE bool read_stream(Reader *in, Stream *stream) {
    if (in->size < 42 || take(in, 32) != 0x664C6143) return false;
    if ((peek(in) >> 32 & 0x7FFFFFFF) != 34) return false;
    Reader info = {in->data, in->size, 8 * 8};
    uint32_t smallest_block = take(&info, 16);
    stream->block = take(&info, 16);
    info.bit += 48;
    stream->rate = take(&info, 20);
    stream->channels = take(&info, 3) + 1;
    stream->depth = take(&info, 5) + 1;
    stream->samples = take(&info, 36);
    if (!stream->block || smallest_block != stream->block || stream->depth > 24) return false;
    for (bool is_last = false; !is_last;) {
        is_last = take(in, 8) >> 7;
        uint64_t length = take(in, 24);
        in->bit += 8 * length;
        if (is_past_the_end(in)) return false;
    }
    return stream->samples > 0;
}
