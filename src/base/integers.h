/* Small integer helpers. */
#ifndef BALUN_BASE_INTEGERS_H
#define BALUN_BASE_INTEGERS_H

#include <stddef.h>
#include <stdint.h>

static inline int64_t min_of(int64_t a, int64_t b) {
    return a < b ? a : b;
}
static inline int64_t max_of(int64_t a, int64_t b) {
    return a > b ? a : b;
}
static inline int64_t magnitude(int64_t a) {
    return a < 0 ? -a : a;
}

/* These take a positive divisor. */
static inline int64_t floor_mod(int64_t a, int64_t b) {
    return (a % b + b) % b;
}
static inline int64_t floor_div(int64_t a, int64_t b) {
    return (a - floor_mod(a, b)) / b;
}
static inline int64_t ceil_div(int64_t a, int64_t b) {
    return floor_div(a + b - 1, b);
}
static inline int64_t round_up(int64_t a, int64_t b) {
    return ceil_div(a, b) * b;
}

static inline int64_t greatest_common_divisor(int64_t a, int64_t b) {
    return b ? greatest_common_divisor(b, a % b) : a;
}

static inline int64_t power_of_two_at_least(int64_t a) {
    return a <= 1 ? 1 : (int64_t)1 << (64 - __builtin_clzll((uint64_t)a - 1));
}

/* FNV-1a. Start from HASH_SEED; chain by passing the last result. */
#define HASH_SEED UINT64_C(0xcbf29ce484222325)
static inline uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t length) {
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ ((const unsigned char *)bytes)[i]) * UINT64_C(0x100000001b3);
    return hash;
}

#endif
