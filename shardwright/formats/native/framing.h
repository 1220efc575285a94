// TFRecord's framing and its CRC32C checksums.

static uint32_t crc_table[256];

static void make_crc_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
        crc_table[byte] = crc;
    }
}

static uint32_t crc_by_table(uint32_t crc, Input in) {
    while (in.at < in.end) crc = crc >> 8 ^ crc_table[(crc ^ *in.at++) & 0xFF];
    return crc;
}

#if defined(__x86_64__)
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_STEP __builtin_ia32_crc32di
#define HAS_CRC_INSTRUCTION __builtin_cpu_supports("sse4.2")
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define CRC_TARGET
#define CRC_STEP __crc32cd
#define HAS_CRC_INSTRUCTION true
#endif

#ifdef CRC_STEP
CRC_TARGET static uint32_t crc_by_instruction(uint32_t crc, Input in) {
    for (uint64_t word; bytes_left(&in) >= 8; in.at += 8) {
        memcpy(&word, in.at, 8);
        crc = CRC_STEP(crc, word);
    }
    return crc_by_table(crc, in);
}
#define CRC (HAS_CRC_INSTRUCTION ? crc_by_instruction : crc_by_table)
#else
#define CRC crc_by_table
#endif

// Takes `size` bytes, and checks the masked checksum that follows them.
INLINE bool take_checked(Input *in, uint64_t size, Input *part) {
    Input stored;
    if (!take(in, size, part) || !take(in, 4, &stored)) return false;
    uint32_t crc = ~CRC(UINT32_MAX, *part), masked = (crc >> 15 | crc << 17) + 0xA282EAD8;
    return !memcmp(&masked, stored.at, 4);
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
