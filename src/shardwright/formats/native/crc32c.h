// The masked CRC32C checksums of TFRecord's framing. A module calls make_crc_table when it loads.

static uint32_t crc_table[256];

static void make_crc_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
        crc_table[byte] = crc;
    }
}

static uint32_t crc_by_table(uint32_t crc, const uint8_t *data, uint64_t size) {
    while (size--) crc = crc >> 8 ^ crc_table[(crc ^ *data++) & 0xFF];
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
#define HAS_CRC_INSTRUCTION 1
#endif

#ifdef CRC_STEP
CRC_TARGET static uint32_t crc_by_instruction(uint32_t crc, const uint8_t *data, uint64_t size) {
    for (uint64_t word; size >= 8; data += 8, size -= 8) {
        memcpy(&word, data, 8);
        crc = CRC_STEP(crc, word);
    }
    return crc_by_table(crc, data, size);
}
#define CRC (HAS_CRC_INSTRUCTION ? crc_by_instruction : crc_by_table)
#else
#define CRC crc_by_table
#endif

static inline uint32_t masked_crc(const void *data, uint64_t size) {
    uint32_t crc = ~CRC(UINT32_MAX, data, size);
    return (crc >> 15 | crc << 17) + 0xA282EAD8;
}
