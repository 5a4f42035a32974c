#include "model/checksum.h"

#include <string.h>

#define PRIME1 UINT64_C(0x9E3779B185EBCA87)
#define PRIME2 UINT64_C(0xC2B2AE3D27D4EB4F)
#define PRIME3 UINT64_C(0x165667B19E3779F9)
#define PRIME4 UINT64_C(0x85EBCA77C2B2AE63)
#define PRIME5 UINT64_C(0x27D4EB2F165667C5)

static uint64_t rotated(uint64_t value, int bits) {
    return value << bits | value >> (64 - bits);
}

static uint64_t little_endian(const unsigned char *bytes, size_t count) {
    uint64_t value = 0;
    memcpy(&value, bytes, count);
    return value;
}

static uint64_t absorbed(uint64_t lane, uint64_t word) {
    lane = rotated(lane + word * PRIME2, 31) * PRIME1;
    __asm__("" : "+r"(lane)); /* Vectorising the lanes would halve the speed. */
    return lane;
}

uint64_t checksum(const void *bytes, size_t length) {
    const unsigned char *at = bytes, *const end = at + length;
    uint64_t hash = PRIME5;
    if (length >= 32) {
        uint64_t lanes[] = {PRIME1 + PRIME2, PRIME2, 0, -PRIME1};
        while (end - at >= 32)
            for (int i = 0; i < 4; i++, at += 8)
                lanes[i] = absorbed(lanes[i], little_endian(at, 8));
        hash = rotated(lanes[0], 1) + rotated(lanes[1], 7) + rotated(lanes[2], 12) +
               rotated(lanes[3], 18);
        for (int i = 0; i < 4; i++)
            hash = (hash ^ absorbed(0, lanes[i])) * PRIME1 + PRIME4;
    }
    hash += length;
    for (; end - at >= 8; at += 8)
        hash = rotated(hash ^ absorbed(0, little_endian(at, 8)), 27) * PRIME1 + PRIME4;
    for (; end - at >= 4; at += 4)
        hash = rotated(hash ^ little_endian(at, 4) * PRIME1, 23) * PRIME2 + PRIME3;
    for (; at < end; at++)
        hash = rotated(hash ^ *at * PRIME5, 11) * PRIME1;
    hash = (hash ^ hash >> 33) * PRIME2;
    hash = (hash ^ hash >> 29) * PRIME3;
    return hash ^ hash >> 32;
}
