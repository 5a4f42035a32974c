/* How hooks reach memory: LOAD, STORE and FOR_LANES. */
#ifndef BALUN_CPU_KERNELS_ACCESS_H
#define BALUN_CPU_KERNELS_ACCESS_H

#include "cpu/kernels/halves.h"

/* Only hooks know addresses. So to prefetch, a template calls a hook with PREFETCHING(args): each
 * dense access then only fetches its cache line, and the compiler drops the arithmetic. With
 * LOCATING(args, &address), a hook that is one plain load only says where it would read. Every Args
 * that a hook sees is the start of a Call. */
typedef struct Call {
    Args args;
    bool prefetches;
    const char **address;
} Call;

#define PLAIN(args_) (&(const Call){*(args_), false, 0}.args)
#define PREFETCHING(args_) (&(const Call){*(args_), true, 0}.args)
#define LOCATING(args_, address_) (&(const Call){*(args_), true, address_}.args)

INLINE bool is_prefetching(const Args *args) {
    return ((const Call *)args)->prefetches;
}

#define FOR_LANES(live)                                                                            \
    for (int lane = 0; lane < LANES && !is_prefetching(args); lane++)                              \
        if ((live) >> lane & 1)

INLINE void prefetch(const char *p, int size, idx stride) {
    if (stride == 1 || stride == -1 || stride == 2)
        fetch_line(p);
    if (stride == 2 && size * LANES >= 64)
        fetch_line(p + 64);
}

/* Where every access runs backwards, a template may take the lanes in the order that memory has
 * them, last first, which spares it the reversals. `live` keeps its usual order. */
#ifndef MIRRORED
#define MIRRORED 0
#endif

INLINE lanes_t reversed_lanes(lanes_t live) {
    return live == ALL_LANES ? live : mask_as_lanes((vb)v_reverse((vf)lanes_as_mask(live)));
}

#define CONVERT(x, type) __builtin_convertvector(x, VECTOR_OF(type, LANES))

/* GCC goes lane by lane unless each step only doubles or halves the width. */
#define VIA_SHORT(x, type) CONVERT(CONVERT(x, short), type)

typedef VECTOR_OF(u8, LANES) Bytes;

INLINE vi v_from_bytes(Bytes bytes) {
    vi x;
#if AVX512
    __asm__("vpmovzxbd %1, %0" : "=v"(x) : "v"(bytes));
#else
    x = VIA_SHORT(bytes, int);
#endif
    return x;
}

INLINE Bytes v_to_bytes(vi x) {
    Bytes bytes;
#if AVX512
    __asm__("vpmovdb %1, %0" : "=v"(bytes) : "v"(x));
#else
    bytes = VIA_SHORT(x, u8);
#endif
    return bytes;
}

/* The bits of LANES floats or bytes from element `start` on, one in each lane. */
INLINE vf load_as_lanes(const void *p, int size, int start) {
    if (size == sizeof(float))
        return v_load((const float *)p + start);
    Bytes bytes;
    __builtin_memcpy(&bytes, (const u8 *)p + start, sizeof bytes);
    return (vf)v_from_bytes(bytes);
}

/* For short strides: whole vectors that cover the lanes and go no further, shuffled together. */
INLINE vf load_spaced(const void *p, int size, int stride) {
    vf x = load_as_lanes(p, size, 0);
    vi from = LANE_NUMBERS * stride;
    UNROLL
    for (int i = 1; i < stride; i++) {
        const int start = i + 1 < stride ? i * LANES : (LANES - 1) * (stride - 1);
        const vi place = LANE_NUMBERS * stride - start;
        const vb inside = (place >= 0) & (place < LANES);
        x = v_shuffle(x, load_as_lanes(p, size, start),
                      (inside & (place + LANES)) | (~inside & from % LANES));
        from = LANE_NUMBERS;
    }
    return x;
}

/* The same for some of the lanes. It reads nothing before the first of them or after the last. */
INLINE vf load_some_spaced(const float *p, int stride, lanes_t live) {
    const int first = __builtin_ctz(live) * stride, last = (31 - __builtin_clz(live)) * stride;
    vf x = {0};
    UNROLL
    for (int start = 0; start < stride * LANES; start += LANES) {
        const vi place = LANE_NUMBERS * stride - start;
        const vb inside = (place >= 0) & (place < LANES);
        const lanes_t some = lanes_within(start - first, 1, last - first + 1, LANES);
        if (!__builtin_constant_p(some) || some)
            x = v_shuffle(x, v_load_lanes(p + start, some),
                          (inside & (place + LANES)) | (~inside & LANE_NUMBERS));
    }
    return v_where(lanes_as_mask(live), x, (vf){0});
}

INLINE vf load_floats(const float *p, idx stride, int phase, lanes_t live) {
    if (stride == 1)
        return v_load_lanes(p, live);
    if (stride == -1)
        return v_reverse(v_load_lanes(p - (LANES - 1), reversed_lanes(live)));
    if (phase >= 0 && live == ALL_LANES)
        return v_unzip(v_load(p - phase), v_load(p - phase + LANES), phase);
    if (stride > 0 && stride <= LANES / 2 && live == ALL_LANES)
        return load_spaced(p, sizeof *p, (int)stride);
    if (stride > 2 && stride <= LANES / 2 && live && __builtin_constant_p(stride) &&
        (stride <= 4 || __builtin_constant_p(live)))
        return load_some_spaced(p, (int)stride, live);
    if (stride != 2)
        return v_gather(p, stride, live);
    const vf wanted = (vf)lanes_as_mask(live), none = {0};
    return v_unzip(v_load_lanes(p, mask_as_lanes((vb)v_zip(wanted, none, 0))),
                   v_load_lanes(p + LANES, mask_as_lanes((vb)v_zip(wanted, none, 1))), 0);
}

/* Copies lanes of `size` bytes each, as they are, into `raw`. */
INLINE void load_raw(void *raw, const char *p, int size, idx stride, int phase, lanes_t live) {
    if (MIRRORED && stride)
        p -= (idx)size * (LANES - 1), stride = 1, live = reversed_lanes(live);
    if (size == sizeof(float)) {
        v_store(raw, load_floats((const float *)p, stride, phase, live));
    } else if (stride == 1 && live == ALL_LANES) {
        __builtin_memcpy(raw, p, (u64)size * LANES);
    } else if (stride == 1 && size == sizeof(Halves) / LANES) {
        *(Halves *)raw = halves_load_lanes((const f16 *)p, live);
    } else if (size == 1 && stride > 1 && stride <= 4 && live == ALL_LANES) {
        *(Bytes *)raw = v_to_bytes((vi)load_spaced(p, size, (int)stride));
    } else {
        for (idx lane = 0; lane < LANES; lane++)
            if (live >> lane & 1)
                __builtin_memcpy((char *)raw + lane * size, p + lane * stride * size, size);
    }
}

INLINE void store_dense(float *p, vf x, lanes_t live) {
    if (STREAMING && live == ALL_LANES && (u64)p % sizeof x == 0)
        v_stream(p, x);
    else
        v_store_lanes(p, x, live);
}

INLINE void store_raw(char *p, const void *raw, int size, idx stride, lanes_t live) {
    if (MIRRORED && stride)
        p -= (idx)size * (LANES - 1), stride = 1, live = reversed_lanes(live);
    if (size == sizeof(float) && stride == 1) {
        store_dense((float *)p, v_load(raw), live);
    } else if (size == sizeof(float) && stride == -1) {
        store_dense((float *)p - (LANES - 1), v_reverse(v_load(raw)), reversed_lanes(live));
    } else if (size == sizeof(float) && stride == 2) {
        const vf x = v_load(raw), wanted = (vf)lanes_as_mask(live), none = {0};
        v_store_lanes((float *)p, v_zip(x, x, 0), mask_as_lanes((vb)v_zip(wanted, none, 0)));
        v_store_lanes((float *)p + LANES, v_zip(x, x, 1),
                      mask_as_lanes((vb)v_zip(wanted, none, 1)));
    } else if (stride == 1 && live == ALL_LANES) {
        __builtin_memcpy(p, raw, (u64)size * LANES);
    } else if (stride == 1 && size == sizeof(Halves) / LANES) {
        halves_store_lanes((f16 *)p, *(const Halves *)raw, live);
    } else {
        for (idx lane = 0; lane < LANES; lane++)
            if (live >> lane & 1)
                __builtin_memcpy(p + lane * stride * size, (const char *)raw + lane * size, size);
    }
}

INLINE vu bf16_bits(vf x) {
    const vu rounded = (vu)x + 0x7fff + ((vu)x >> 16 & 1);
    return (vu)v_where(x != x, v_splat(NOT_A_NUMBER), (vf)rounded) & 0xffff0000;
}

/* From the lanes in memory to those in registers, and back. */
#define FROM_boolean(raw) (VIA_SHORT(raw, int) != 0)
#define FROM_u8(raw) v_from_bytes(raw)
#define FROM_i8(raw) VIA_SHORT(raw, int)
#define FROM_i16(raw) CONVERT(raw, int)
#define FROM_i32(raw) (raw)
#define FROM_i64(raw) (raw)
#define FROM_f16(raw) v_from_f16(raw)
#define FROM_bf16(raw) v_from_bf16(raw)
#define FROM_f32(raw) (raw)
#define FROM_f64(raw) (raw)

#define TO_boolean(x) VIA_SHORT((x)&1, u8)
#define TO_u8(x) v_to_bytes(x)
#define TO_i8(x) CONVERT(v_to_bytes(x), i8)
#define TO_i16(x) CONVERT(x, i16)
#define TO_i32(x) (x)
#define TO_i64(x) (x)
#define TO_f16(x) v_to_f16(x)
#define TO_bf16(x) v_exact_bf16(x) /* Hooks round after every operation. */
#define TO_f32(x) (x)
#define TO_f64(x) (x)

#define SPLAT(type, scalar) ((scalar) - (type){0})

#define LOAD(pack, dtype, p, stride, width, phase, read_only, live)                                \
    do {                                                                                           \
        VECTOR_OF(dtype, LANES) raw = {0};                                                         \
        if (((const Call *)args)->address) {                                                       \
            *((const Call *)args)->address = (const char *)(p);                                    \
        } else if (is_prefetching(args)) {                                                         \
            prefetch((const char *)(p), sizeof(dtype), stride);                                    \
        } else if ((stride) == 0) {                                                                \
            (pack) =                                                                               \
                SPLAT(__typeof__(pack), (__typeof__((pack)[0]))((live) ? read_##dtype(p) : 0));    \
        } else {                                                                                   \
            load_raw(&raw, (const char *)(p), sizeof(dtype), stride, phase, live);                 \
            (pack) = FROM_##dtype(raw);                                                            \
        }                                                                                          \
    } while (0)

#define LOAD_PAIRS(even, odd, dtype, p, width, read_only, live)                                    \
    LOAD(even, dtype, p, 2, width, 0, read_only, live);                                            \
    LOAD(odd, dtype, (p) + 1, 2, width, 1, read_only, live)

#define LOAD_APART(pack, dtype, p, stride, live)                                                   \
    FOR_LANES (live)                                                                               \
    (pack)[lane] = read_##dtype((p) + (idx)lane * (stride))

#define STORE_APART(pack, dtype, p, stride, live)                                                  \
    FOR_LANES (live)                                                                               \
    write_##dtype((p) + (idx)lane * (stride), (pack)[lane])

#define STORE(pack, dtype, p, stride, width, live)                                                 \
    do {                                                                                           \
        const VECTOR_OF(dtype, LANES) raw = TO_##dtype(pack);                                      \
        if (!is_prefetching(args))                                                                 \
            store_raw((char *)(p), &raw, sizeof(dtype), stride, live);                             \
        else if (!STREAMING)                                                                       \
            prefetch((const char *)(p), sizeof(dtype), stride);                                    \
    } while (0)

#endif
