/* Vectors of LANES values, on the compiler's vector extensions. Whatever depends on the instruction
 * set is here. Builtins are used where GCC and Clang spell them alike, and single instructions of
 * assembly elsewhere: <immintrin.h> alone takes longer to compile than most kernels. */
#ifndef BALUN_CPU_KERNELS_VECTOR_H
#define BALUN_CPU_KERNELS_VECTOR_H

#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)

/* UNROLL is for loops whose trip count is known once they are inlined. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLL PRAGMA(clang loop unroll(full))
#define NO_UNROLL PRAGMA(clang loop unroll(disable))
#else
#define UNROLL PRAGMA(GCC unroll 64)
#define NO_UNROLL PRAGMA(GCC unroll 1)
#endif
#if defined(LIGHT_HOOK) && LIGHT_HOOK
#define UNROLL_IF_LIGHT UNROLL
#else
#define UNROLL_IF_LIGHT NO_UNROLL
#endif

#define MASK(condition) (-(int)(condition))
#define LIBM(name) __builtin_##name
#define INLINE_EXP

typedef _Bool bool;
enum { false, true };

#include "emit/kernels/scalar.h"

#define VECTOR_OF(type, count) type __attribute__((vector_size((count) * sizeof(type))))
typedef VECTOR_OF(float, LANES) vf;
typedef VECTOR_OF(double, LANES) vd;
typedef VECTOR_OF(i64, LANES) vl;
typedef VECTOR_OF(int, LANES) vi;
typedef VECTOR_OF(unsigned, LANES) vu;
typedef vi vb; /* All ones for true. */

#define ALL_LANES ((lanes_t)((1U << LANES) - 1))

#if defined(__AVX512F__)
#define AVX512 1
#define LANE_NUMBERS ((vi){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#elif defined(__AVX2__)
#define AVX2 1
#define LANE_NUMBERS ((vi){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define LANE_NUMBERS ((vi){0, 1, 2, 3})
#endif

/* Subtracting zero keeps the sign of a zero. */
INLINE vf v_splat(float x) {
    return x - (vf){0};
}

/* Four bytes at any address, as they are, in every lane. */
INLINE vf v_splat_word(const void *p) {
    int word;
    __builtin_memcpy(&word, p, sizeof word);
    return (vf)(word + (vi){0});
}

INLINE vf v_load(const void *p) {
    vf x;
    __builtin_memcpy(&x, p, sizeof x);
    return x;
}

INLINE void v_store(void *p, vf x) {
    __builtin_memcpy(p, &x, sizeof x);
}

INLINE lanes_t lanes_below(idx count) {
    return first_lanes(count, LANES);
}

/* The lanes within `extent` of a vector that starts at `at`, a multiple of LANES below it. */
INLINE lanes_t lanes_from(idx at, idx extent) {
    return extent % LANES ? lanes_below(extent - at) : ALL_LANES;
}

INLINE vb lanes_as_mask(lanes_t lanes) {
    return ((1 << LANE_NUMBERS) & (int)lanes) != 0;
}

INLINE lanes_t mask_as_lanes(vb truth) {
#if AVX512
    return __builtin_ia32_cvtd2mask512(truth);
#elif AVX2
    return (lanes_t)__builtin_ia32_movmskps256((vf)truth);
#elif defined(__x86_64__)
    return (lanes_t)__builtin_ia32_movmskps((vf)truth);
#else
    const vi bits = truth & (1 << LANE_NUMBERS);
    return (lanes_t)(bits[0] | bits[1] | bits[2] | bits[3]);
#endif
}

INLINE vf v_where(vb condition, vf a, vf b) {
    return (vf)((condition & (vi)a) | (~condition & (vi)b));
}

/* Lane i is lane from[i] of a followed by b. `from` should be known at compile time. */
INLINE vf v_shuffle(vf a, vf b, vi from) {
#ifdef __clang__
    vf result = a;
    UNROLL
    for (int lane = 0; lane < LANES; lane++)
        result[lane] = (from[lane] < LANES ? a : b)[from[lane] % LANES];
    return result;
#else
    return __builtin_shuffle(a, b, from);
#endif
}

INLINE vf v_reverse(vf x) {
    return v_shuffle(x, x, LANES - 1 - LANE_NUMBERS);
}

/* The even (0) or odd (1) lanes of a followed by b. */
INLINE vf v_unzip(vf a, vf b, int parity) {
#if AVX2 /* GCC would take three slower shuffles. */
    const vf in_halves = v_shuffle(a, b, (vi){0, 2, 8, 10, 4, 6, 12, 14} + parity);
    return (vf)__builtin_ia32_permdf256((VECTOR_OF(double, 4))in_halves, 0xd8);
#else
    return v_shuffle(a, b, 2 * LANE_NUMBERS + parity);
#endif
}

/* The first (0) or second (1) half of a[0], b[0], a[1], b[1]... */
INLINE vf v_zip(vf a, vf b, int half) {
    return v_shuffle(a, b, (LANE_NUMBERS >> 1) + (LANE_NUMBERS & 1) * LANES + half * LANES / 2);
}

/* Turns the LANES rows of a square into its columns. */
INLINE void v_transpose(vf *rows) {
    UNROLL
    for (int round = 1; round < LANES; round *= 2) {
        vf zipped[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++)
            zipped[i] = v_zip(rows[i / 2], rows[i / 2 + LANES / 2], i % 2);
        UNROLL
        for (int i = 0; i < LANES; i++)
            rows[i] = zipped[i];
    }
}

/* Each lane's neighbour `distance` away, a power of two. */
INLINE vf v_exchange(vf x, int distance) {
    return v_shuffle(x, x, LANE_NUMBERS ^ distance);
}

INLINE float v_sum_across(vf x) {
    UNROLL
    for (int distance = LANES / 2; distance; distance /= 2)
        x += v_exchange(x, distance);
    return x[0];
}

/* Dead lanes touch no memory, and load as zero. */
INLINE vf v_load_lanes(const float *p, lanes_t live) {
#if AVX512
    if (__builtin_constant_p(live) && live == ALL_LANES)
        return v_load(p);
    return __builtin_ia32_loadups512_mask(p, (vf){0}, (unsigned short)live);
#else
    if (__builtin_expect(live == ALL_LANES, 1))
        return v_load(p);
#if AVX2
    return __builtin_ia32_maskloadps256((const vf *)p, lanes_as_mask(live));
#else
    return (vf){live & 1 ? p[0] : 0, live & 2 ? p[1] : 0, live & 4 ? p[2] : 0, live & 8 ? p[3] : 0};
#endif
#endif
}

INLINE void v_store_lanes(float *p, vf x, lanes_t live) {
#if AVX512
    if (__builtin_constant_p(live) && live == ALL_LANES)
        v_store(p, x);
    else
        __builtin_ia32_storeups512_mask(p, x, (unsigned short)live);
#else
    if (__builtin_expect(live == ALL_LANES, 1)) {
        v_store(p, x);
        return;
    }
#if AVX2
    __builtin_ia32_maskstoreps256((vf *)p, lanes_as_mask(live), x);
#else
    UNROLL
    for (int lane = 0; lane < LANES; lane++)
        if (live >> lane & 1)
            p[lane] = x[lane];
#endif
#endif
}

/* A gather instruction is no faster than separate loads, but it can skip lanes. */
INLINE vf v_gather(const float *p, idx stride, lanes_t live) {
    vf x = {0};
    if (__builtin_constant_p(live) && live == ALL_LANES) {
        UNROLL
        for (idx lane = 0; lane < LANES; lane++)
            x[lane] = p[lane * stride];
        return x;
    }
#if AVX512
    if (stride == (int)(stride * LANES) / LANES)
        return __builtin_ia32_gathersiv16sf(x, p, LANE_NUMBERS * (int)stride, (unsigned short)live,
                                            sizeof(float));
#endif
    for (idx lane = 0; lane < LANES; lane++)
        if (live >> lane & 1)
            x[lane] = p[lane * stride];
    return x;
}

/* Stores to an aligned vector without reading its cache line first. Other threads may see it only
 * after end_streaming. ARM cores notice runs of whole lines by themselves. */
INLINE void v_stream(float *p, vf x) {
#if AVX512 || AVX2
    __asm__("vmovntps %1, %0" : "=m"(*(vf *)p) : "v"(x));
#else
    v_store(p, x);
#endif
}

/* GCC deletes a loop that holds nothing but its own builtin for this. */
INLINE void fetch_line(const void *p) {
#if defined(__x86_64__)
    __asm__ volatile("prefetcht0 %0" : : "m"(*(const char *)p));
#else
    __asm__ volatile("prfm pldl1keep, [%0]" : : "r"(p));
#endif
}

/* For a line that is not wanted for a while. */
INLINE void fetch_line_to_l2(const void *p) {
#if defined(__x86_64__)
    __asm__ volatile("prefetcht1 %0" : : "m"(*(const char *)p));
#else
    __asm__ volatile("prfm pldl2keep, [%0]" : : "r"(p));
#endif
}

INLINE void end_streaming(void) {
#if AVX512 || AVX2
    __asm__ volatile("sfence" ::: "memory");
#endif
}

/* Rounded once, except on x86 before AVX2. */
INLINE vf v_fma(vf a, vf b, vf c) {
#if AVX512
    return __builtin_ia32_vfmaddps512_mask(a, b, c, ALL_LANES, 4 /* The current rounding mode. */);
#elif defined(__x86_64__) && !AVX2
    return a * b + c;
#elif defined(__clang__)
#pragma clang fp contract(on)
    return a * b + c;
#elif AVX2
    return __builtin_ia32_vfmaddps256(a, b, c);
#else
    return __builtin_aarch64_fmav4sf(a, b, c);
#endif
}

/* c plus the products of two pairs of bfloat16 in each lane, on a target that has the instruction.
 * It takes subnormal numbers as zero. */
INLINE vf v_fma_pairs(vf a, vf b, vf c) {
#if AVX512
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#else
    (void)a, (void)b, (void)c;
    __builtin_trap();
#endif
}

/* From floats that hold bfloat16 values. */
INLINE vf as_pairs(vf low, vf high) {
    return (vf)((vu)low >> 16 | (vu)high);
}

/* The lanes of a and then b, rounded to bfloat16, on the same targets as v_fma_pairs. */
INLINE vf v_round_to_pairs(vf a, vf b) {
#if AVX512
    __asm__("vcvtne2ps2bf16 %0, %1, %0" : "+v"(a) : "v"(b));
    return a;
#else
    (void)a, (void)b;
    __builtin_trap();
#endif
}

/* A function of one vector, as an instruction of AVX or NEON, or else as calls to the C library. */
#if AVX512 || AVX2
#define INSTRUCTION(x, avx, neon, function) __asm__(avx " %0, %0" : "+v"(x))
#elif defined(__aarch64__)
#define INSTRUCTION(x, avx, neon, function) __asm__(neon " %0.4s, %0.4s" : "+w"(x))
#else
#define INSTRUCTION(x, avx, neon, function)                                                        \
    ((x) = (vf){LIBM(function)((x)[0]), LIBM(function)((x)[1]), LIBM(function)((x)[2]),            \
                LIBM(function)((x)[3])})
#endif
#if AVX512
#define AVX_ROUND "vrndscaleps"
#else
#define AVX_ROUND "vroundps"
#endif

INLINE vf v_sqrt(vf x) {
    INSTRUCTION(x, "vsqrtps", "fsqrt", sqrtf);
    return x;
}

INLINE vf v_round(vf x) {
    INSTRUCTION(x, AVX_ROUND " $8,", "frintn", rintf);
    return x;
}

INLINE vf v_floor(vf x) {
    INSTRUCTION(x, AVX_ROUND " $9,", "frintm", floorf);
    return x;
}

INLINE vf v_ceil(vf x) {
    INSTRUCTION(x, AVX_ROUND " $10,", "frintp", ceilf);
    return x;
}

INLINE vf v_trunc(vf x) {
    INSTRUCTION(x, AVX_ROUND " $11,", "frintz", truncf);
    return x;
}

/* x, unless it is beyond `limit`. A NaN in x stays, as does x where the limit is NaN or equal. */
INLINE vf v_at_least(vf x, vf limit) {
#if AVX512 || AVX2
    vf result;
    __asm__("vmaxps %1, %2, %0" : "=v"(result) : "v"(x), "v"(limit));
    return result;
#else
    return v_where(x < limit, limit, x);
#endif
}

INLINE vf v_at_most(vf x, vf limit) {
#if AVX512 || AVX2
    vf result;
    __asm__("vminps %1, %2, %0" : "=v"(result) : "v"(x), "v"(limit));
    return result;
#else
    return v_where(x > limit, limit, x);
#endif
}

/* The same two, but a NaN in either stays. GCC would spend four instructions on what takes two. */
INLINE vf v_max(vf a, vf b) {
#if AVX512
    unsigned short ordered;
    if (!__builtin_constant_p(b[0])) {
        __asm__("vcmpordps %0, %0, %1; vmaxps %2, %0, %0%{%1%}"
                : "+v"(b), "=&Yk"(ordered)
                : "v"(a));
        return b;
    }
#endif
    return v_where(b != b, b, v_at_least(a, b));
}

INLINE vf v_min(vf a, vf b) {
#if AVX512
    unsigned short ordered;
    if (!__builtin_constant_p(b[0])) {
        __asm__("vcmpordps %0, %0, %1; vminps %2, %0, %0%{%1%}"
                : "+v"(b), "=&Yk"(ordered)
                : "v"(a));
        return b;
    }
#endif
    return v_where(b != b, b, v_at_most(a, b));
}

/* `usual` where x is positive and finite, and elsewhere the logarithm of x. */
INLINE vf v_logarithm_limits(vf x, vf usual) {
#if AVX512 /* A nibble for each class of x names the result. */
    __asm__("vfixupimmps $0, %2, %1, %0" : "+v"(usual) : "v"(x), "v"(0x03530422 + (vi){0}));
    return usual;
#else
    return v_where(x > 0, v_where(x < INFINITE, usual, x),
                   v_where(x == 0, v_splat(-INFINITE), v_splat(NOT_A_NUMBER)));
#endif
}

#if AVX512 || AVX2
/* The lanes of `table` that the low bits of each index name. */
INLINE vf v_lookup(vf table, vi index) {
    vf result;
    __asm__("vpermps %2, %1, %0" : "=v"(result) : "v"(index), "v"(table));
    return result;
}
#endif

/* x * 2^n, for whole n within 250 of zero. */
INLINE vf v_scale(vf x, vf n) {
#if AVX512
    vf result;
    __asm__("vscalefps %2, %1, %0" : "=v"(result) : "v"(x), "v"(n));
    return result;
#else
    const vi whole = __builtin_convertvector(n, vi), half = whole >> 1;
    return x * (vf)((vu)(half + 127) << 23) * (vf)((vu)(whole - half + 127) << 23);
#endif
}

typedef VECTOR_OF(f16, LANES) Halves;

INLINE Halves halves_load_lanes(const f16 *p, lanes_t live) {
#if AVX512
    return (Halves)__builtin_ia32_loaddquhi256_mask((const void *)p, (VECTOR_OF(short, LANES)){0},
                                                    (unsigned short)live);
#else
    Halves halves = {0};
    for (int lane = 0; lane < LANES; lane++)
        if (live >> lane & 1)
            halves[lane] = p[lane];
    return halves;
#endif
}

INLINE void halves_store_lanes(f16 *p, Halves halves, lanes_t live) {
#if AVX512
    __builtin_ia32_storedquhi256_mask((void *)p, (VECTOR_OF(short, LANES))halves,
                                      (unsigned short)live);
#else
    for (int lane = 0; lane < LANES; lane++)
        if (live >> lane & 1)
            p[lane] = halves[lane];
#endif
}

INLINE vf v_from_f16(Halves halves) {
    vf x = {0};
#if AVX512 || AVX2
    __asm__("vcvtph2ps %1, %0" : "=v"(x) : "v"(halves));
#else
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = float_from_f16(halves[lane]);
#endif
    return x;
}

INLINE Halves v_to_f16(vf x) {
    Halves halves = {0};
#if AVX512 || AVX2
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(x));
#else
    for (int lane = 0; lane < LANES; lane++)
        halves[lane] = f16_from_float(x[lane]);
#endif
    return halves;
}

/* Left to itself, GCC converts these half a vector at a time. */
INLINE vf v_from_bf16(Halves halves) {
    vu wide;
#if AVX512 || AVX2
    __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "v"(halves));
#else
    wide = __builtin_convertvector(halves, vu);
#endif
    return (vf)(wide << 16);
}

/* For values that bfloat16 holds exactly. */
INLINE Halves v_exact_bf16(vf x) {
    Halves halves;
#if AVX512
    __asm__("vpmovdw %1, %0" : "=v"(halves) : "v"((vu)x >> 16));
#else
    halves = __builtin_convertvector((vu)x >> 16, Halves);
#endif
    return halves;
}

/* LANES doubles, as two registers. Compilers keep a whole vd in memory too readily. */
typedef VECTOR_OF(double, LANES / 2) HalfDoubles;
typedef struct Doubles {
    HalfDoubles low, high;
} Doubles;

INLINE Doubles wide_splat(double x) {
    return (Doubles){x - (HalfDoubles){0}, x - (HalfDoubles){0}};
}
INLINE Doubles wide_add(Doubles a, Doubles b) {
    return (Doubles){a.low + b.low, a.high + b.high};
}
INLINE Doubles wide_sub(Doubles a, Doubles b) {
    return (Doubles){a.low - b.low, a.high - b.high};
}
INLINE Doubles wide_mul(Doubles a, Doubles b) {
    return (Doubles){a.low * b.low, a.high * b.high};
}
INLINE Doubles wide_div(Doubles a, Doubles b) {
    return (Doubles){a.low / b.low, a.high / b.high};
}

INLINE HalfDoubles half_fma(HalfDoubles a, HalfDoubles b, HalfDoubles c) {
#if AVX512 || AVX2
    __asm__("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#else
    return a * b + c;
#endif
}

INLINE Doubles wide_fma(Doubles a, Doubles b, Doubles c) {
    return (Doubles){half_fma(a.low, b.low, c.low), half_fma(a.high, b.high, c.high)};
}

INLINE Doubles widen(vf x) {
    Doubles wide;
#if AVX512 || AVX2
    const union {
        vf whole;
        VECTOR_OF(float, LANES / 2) half[2];
    } parts = {x};
    __asm__("vcvtps2pd %1, %0" : "=v"(wide.low) : "v"(parts.half[0]));
    __asm__("vcvtps2pd %1, %0" : "=v"(wide.high) : "v"(parts.half[1]));
#else
    wide = (Doubles){{x[0], x[1]}, {x[2], x[3]}};
#endif
    return wide;
}

/* The even lanes in `low` and the odd ones in `high`. */
INLINE Doubles widen_pairs(vf x) {
#if AVX2 /* Shuffles within 128 bits are much the cheaper. */
    const vf other = v_exchange(x, 4);
    return (Doubles){widen(v_shuffle(x, other, (vi){0, 2, 8, 10, 4, 6, 12, 14})).low,
                     widen(v_shuffle(x, other, (vi){1, 3, 9, 11, 5, 7, 13, 15})).low};
#else
    return widen(v_shuffle(x, x, 2 * LANE_NUMBERS % LANES + 2 * LANE_NUMBERS / LANES));
#endif
}

/* The lanes of a followed by b, from `first` on. */
INLINE HalfDoubles half_shift(HalfDoubles a, HalfDoubles b, int first) {
    return (HalfDoubles)v_shuffle((vf)a, (vf)b, LANE_NUMBERS + 2 * first);
}

/* Fills the first half of the lanes. */
INLINE vf narrow_half(HalfDoubles x) {
#if AVX512
    __asm__("vcvtpd2ps %0, %t0" : "+v"(x));
    return (vf)x;
#elif AVX2
    __asm__("vcvtpd2ps %0, %x0" : "+v"(x));
    return (vf)x;
#else
    return (vf){(float)x[0], (float)x[1]};
#endif
}

INLINE vf narrow(Doubles x) {
    return v_shuffle(narrow_half(x.low), narrow_half(x.high),
                     LANE_NUMBERS + (LANE_NUMBERS & LANES / 2));
}

INLINE double wide_sum_across(Doubles x) {
    HalfDoubles sum = x.low + x.high;
    UNROLL
    for (int distance = LANES / 2; distance > 1; distance /= 2)
        sum += (HalfDoubles)v_exchange((vf)sum, distance);
    return sum[0];
}

#endif
