// Turns a span of a FLAC file's frames into samples.

typedef double Doubles __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(16), aligned(4), may_alias));

// Returns whether a frame header follows `from`, and gives the first.
INLINE bool find_frame(const Reader *in, const Stream *stream, uint64_t from, Frame *frame) {
    const uint8_t *end = in->data + in->size;
    for (const uint8_t *at = in->data + from; (at = memchr(at, 0xFF, end - at)); at++)
        if (read_frame_header(&(Reader){in->data, in->size, 8 * (at - in->data)}, stream, frame))
            return true;
    return false;
}

// Moves from the first frame to frame `number`, by bisection. Other bytes rarely look like a
// header, checksum and all. If some do, this fails or `read_frame` does.
INLINE bool seek(Reader *in, const Stream *stream, uint64_t number) {
    for (uint64_t low = in->bit >> 3, high = in->size; number && low < high;) {
        uint64_t middle = low + (high - low) / 2;
        Frame frame;
        if (!find_frame(in, stream, middle, &frame) || frame.number > number) high = middle;
        else if (frame.number < number) low = frame.start + 1;
        else return in->bit = 8 * frame.start, true;
    }
    return !number;
}

// Adds each lane's predictions to its residuals. A sample depends on the one before it, so only
// different subframes can share a vector. The sums have under 53 bits, so doubles hold them exactly.
INLINE void predict(const Predictor predictors[LANES], int32_t *values, size_t block) {
    const double rounder = 0x1.8p52;  // Adding it leaves no bits for a fraction.
    Doubles weights[MAX_ORDER][2], to_floor[2], history[2 * MAX_ORDER][2];
    size_t order = 0;
    for (int lane = 0; lane < LANES; lane++)
        if (predictors[lane].order > order) order = predictors[lane].order;
    for (int lane = 0; lane < LANES; lane++) {
        const Predictor *own = predictors + lane;
        double unit = 1.0 / (1 << own->shift);
        to_floor[lane / 4][lane % 4] = (unit - 1) / 2;
        for (size_t at = 0; at < order; at++) {
            int64_t sum = 0;
            for (size_t back = 0; at >= own->order && back < own->order; back++)
                sum += (int64_t)own->weights[back] * values[(at - 1 - back) * LANES + lane];
            history[at][lane / 4][lane % 4] = values[at * LANES + lane] += sum >> own->shift;
            weights[order - 1 - at][lane / 4][lane % 4] = own->weights[at] * unit;
        }
    }
    // `history` is a ring that is stored twice over, so the last `order` samples are contiguous.
    for (size_t at = order, oldest = 0; order && at < block; at++) {
        Ints *row = (Ints *)(values + at * LANES);
        Doubles sums[2];
        for (int half = 0; half < 2; half++)
            sums[half] = __builtin_convertvector(row[half], Doubles) + to_floor[half];
        for (size_t tap = 0; tap < order; tap++)
            for (int half = 0; half < 2; half++)
                sums[half] += weights[tap][half] * history[oldest + tap][half];
        for (int half = 0; half < 2; half++) {
            Doubles sample = sums[half] + rounder - rounder;
            history[oldest][half] = history[oldest + order][half] = sample;
            row[half] = __builtin_convertvector(sample, Ints);
        }
        oldest = oldest + 1 < order ? oldest + 1 : 0;
    }
}

// Writes samples of one frame as floats. It fails if one does not fit the stream's depth.
INLINE bool write_samples(const Stream *stream, uint32_t layout, const Predictor *predictors,
                          const int32_t *values, size_t count, float *out) {
    uint32_t half = 1u << (stream->depth - 1), seen = 0, channels = stream->channels;
    float unit = 1.0f / half;
    for (uint32_t channel = 0; layout < LEFT_SIDE && channel < channels; channel++) {
        uint32_t wasted = predictors[channel].wasted;
        for (size_t at = 0; at < count; at++) {
            int32_t sample = (uint32_t)values[at * LANES + channel] << wasted;
            seen |= sample + half;
            out[at * channels + channel] = sample * unit;
        }
    }
    for (size_t at = 0; layout >= LEFT_SIDE && at < count; at++) {
        int32_t first = (uint32_t)values[at * LANES] << predictors[0].wasted;
        int32_t second = (uint32_t)values[at * LANES + 1] << predictors[1].wasted;
        int32_t left = layout == LEFT_SIDE    ? first
                       : layout == SIDE_RIGHT ? first + second
                                              : first + ((second + 1) >> 1);
        int32_t right = layout == SIDE_RIGHT ? second : left - second;
        seen |= (left + half) | (right + half);
        out[2 * at] = left * unit;
        out[2 * at + 1] = right * unit;
    }
    return !(seen >> stream->depth);
}

// `values` has room for LANES subframes of at least MAX_ORDER samples.
INLINE bool decode_span(Reader *in, const Stream *stream, uint64_t start, uint64_t stop,
                        int32_t *values, float *out) {
    uint32_t channels = stream->channels;
    uint64_t number = start / stream->block;
    if (!seek(in, stream, number)) return false;
    while (start < stop) {
        Predictor predictors[LANES] = {{0}};
        Frame frames[LANES];
        size_t count = 0;
        for (; count < LANES / channels && number * stream->block < stop; count++, number++) {
            size_t lane = count * channels;
            if (!read_frame(in, stream, number, frames + count, predictors + lane, values + lane))
                return false;
        }
        predict(predictors, values, stream->block);
        for (size_t each = 0, lane = 0; each < count; each++, lane += channels) {
            size_t skipped = start % stream->block;
            size_t taken = least(frames[each].block - skipped, stop - start);
            if (!write_samples(stream, frames[each].layout, predictors + lane,
                               values + skipped * LANES + lane, taken, out))
                return false;
            start += taken;
            out += taken * channels;
        }
    }
    return true;
}
