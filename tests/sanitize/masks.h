/* Sanitizers do not see into masked loads, stores and gathers, which is where a kernel's tails are.
 * So each first reads its live lanes in plain C. */
static __attribute__((noinline, unused)) void touch_lanes(const void *p, long size, unsigned live,
                                                          const int *offsets) {
    for (int lane = 0; lane < 16; lane++) {
        if (live >> lane & 1) {
            const volatile char *element = p + size * (offsets ? offsets[lane] : lane);
            (void)element[0], (void)element[size - 1];
        }
    }
}

#define TOUCHING(access, p, size, live, offsets) (touch_lanes(p, size, live, offsets), access)
#define SIGNS(mask) __builtin_ia32_movmskps256((vf)(mask))

#define __builtin_ia32_loadups512_mask(p, x, live)                                                 \
    TOUCHING(__builtin_ia32_loadups512_mask(p, x, live), p, 4, live, 0)
#define __builtin_ia32_storeups512_mask(p, x, live)                                                \
    TOUCHING(__builtin_ia32_storeups512_mask(p, x, live), p, 4, live, 0)
#define __builtin_ia32_loaddquhi256_mask(p, x, live)                                               \
    TOUCHING(__builtin_ia32_loaddquhi256_mask(p, x, live), p, 2, live, 0)
#define __builtin_ia32_storedquhi256_mask(p, x, live)                                              \
    TOUCHING(__builtin_ia32_storedquhi256_mask(p, x, live), p, 2, live, 0)
#define __builtin_ia32_gathersiv16sf(x, p, offsets, live, size)                                    \
    TOUCHING(__builtin_ia32_gathersiv16sf(x, p, offsets, live, size), p, size, live,               \
             (const int *)(vi[]){offsets})
#define __builtin_ia32_maskloadps256(p, mask)                                                      \
    TOUCHING(__builtin_ia32_maskloadps256(p, mask), p, 4, SIGNS(mask), 0)
#define __builtin_ia32_maskstoreps256(p, mask, x)                                                  \
    TOUCHING(__builtin_ia32_maskstoreps256(p, mask, x), p, 4, SIGNS(mask), 0)
