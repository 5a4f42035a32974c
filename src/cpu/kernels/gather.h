/* Loads whose lanes have no constant stride: GATHER, and the words that its offsets are made of.
 *
 * Many such loads enlarge an image, so their lanes lie in one short window of
 * memory. Loading the window and permuting it is several times faster than fetching each lane. */
#ifndef BALUN_CPU_KERNELS_GATHER_H
#define BALUN_CPU_KERNELS_GATHER_H

#include "cpu/kernels/access.h"

#define COUNT_FROM(first) ((u32)(first) + (vu)LANE_NUMBERS)

/* safe_index in each lane, for an extent of 32 bits. */
INLINE vu safe_indices(const vl *indices, u32 extent) {
    const vf first = v_load(indices), second = v_load((const vf *)indices + 1);
    const vu low = (vu)v_unzip(first, second, 0), high = (vu)v_unzip(first, second, 1);
    return low & (vu)((high == 0) & (low < extent));
}

#define SAFE_INDICES(pack, extent) safe_indices(&(pack), (u32)(extent))

typedef enum Format { FORMAT_f32, FORMAT_f16, FORMAT_bf16 } Format;

INLINE vf from_halves(Halves halves, Format format) {
    return format == FORMAT_f16 ? v_from_f16(halves) : v_from_bf16(halves);
}

/* It is long, so hooks share it. Dead lanes read what the first live one does. */
static __attribute__((noinline, unused)) vf load_each(const void *p, Format format, vi offsets,
                                                      lanes_t live) {
    offsets =
        (vi)v_where(lanes_as_mask(live), (vf)offsets, (vf)(offsets[__builtin_ctz(live)] + (vi){0}));
    vf x = {0};
    Halves halves = {0};
    UNROLL
    for (int lane = 0; lane < LANES; lane++) {
        if (format == FORMAT_f32)
            x[lane] = ((const float *)p)[offsets[lane]];
        else
            halves[lane] = ((const f16 *)p)[offsets[lane]];
    }
    return format == FORMAT_f32 ? x : from_halves(halves, format);
}

INLINE vf gather(const void *p, Format format, vi offsets, lanes_t live) {
    if (!live)
        return (vf){0};
#if AVX512 || AVX2
    /* The window runs from one live lane's element to another's, so it is inside the tensor. */
    const int first = offsets[__builtin_ctz(live)];
    const u32 span = (u32)(offsets[31 - __builtin_clz(live)] - first);
    const vu ahead = (vu)offsets - (u32)first;
    if (span < LANES && !(live & mask_as_lanes(ahead > span))) {
        const lanes_t inside = (2U << span) - 1;
        const vf window =
            format == FORMAT_f32
                ? v_load_lanes((const float *)p + first, inside)
                : from_halves(halves_load_lanes((const f16 *)p + first, inside), format);
        return v_where(lanes_as_mask(live), v_lookup(window, (vi)ahead), (vf){0});
    }
#endif
#if AVX512
    if (format == FORMAT_f32)
        return __builtin_ia32_gathersiv16sf((vf){0}, p, offsets, (unsigned short)live,
                                            sizeof(float));
#endif
    return v_where(lanes_as_mask(live), load_each(p, format, offsets, live), (vf){0});
}

#define GATHER(pack, dtype, p, offsets, live)                                                      \
    do {                                                                                           \
        if (!is_prefetching(args))                                                                 \
            (pack) = gather(p, FORMAT_##dtype, (vi)(offsets), live);                               \
    } while (0)

#endif
