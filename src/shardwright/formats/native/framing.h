// TFRecord's framing.

// Takes `size` bytes, and checks the masked checksum that follows them.
INLINE bool take_checked(Input *in, uint64_t size, Input *part) {
    Input stored;
    if (!take(in, size, part) || !take(in, 4, &stored)) return false;
    uint32_t masked = masked_crc(part->at, size);
    return !memcmp(&masked, stored.at, 4);
}

// Appends the offset after each whole record, up to any damaged header. It checks no payload.
static bool find_ends(Input in, int64_t offset, Output *ends) {
    const uint8_t *first = in.at;
    for (Input header, rest; take_checked(&in, 8, &header);) {
        uint64_t size;
        memcpy(&size, header.at, 8);
        if (!take(&in, size, &rest) || !take(&in, 4, &rest)) break;
        if (!append_int64(ends, offset + (in.at - first))) return false;
    }
    return true;
}

// Appends the start and stop offsets of each record's payload.
static bool unframe(Input in, Output *bounds) {
    const uint8_t *first = in.at;
    for (Input header, payload; bytes_left(&in);) {
        uint64_t size;
        if (!take_checked(&in, 8, &header)) return false;
        memcpy(&size, header.at, 8);
        if (!take_checked(&in, size, &payload)) return false;
        if (!append_int64(bounds, payload.at - first)) return false;
        if (!append_int64(bounds, payload.end - first)) return false;
    }
    return true;
}
