/* The words that hooks are written in, for CUDA: see emit/kernels/README.md. */
#ifndef BALUN_CUDA_KERNELS_PRELUDE_CUH
#define BALUN_CUDA_KERNELS_PRELUDE_CUH

#include "cuda/kernels/ptx.cuh"

#define HOOK INLINE
#define MASK(condition) ((mask)(condition))
#define LIBM(name) name

#include "emit/kernels/scalar.h"

typedef float vf;
typedef double vd;
typedef i64 vl;
typedef mask vb;

#include "emit/kernels/operators.h"

#define PACK(type, name) type name[HOOK_LANES] = {}
#define EACH_LANE()                                                                                \
    UNROLL                                                                                         \
    for (int lane = 0; lane < HOOK_LANES; lane++)
#define FOR_LANES(live)                                                                            \
    EACH_LANE ()                                                                                   \
        if ((live) >> lane & 1)
#define LANE(pack) (pack)[lane]
#define ARGUMENT(type, array) (array)[lane]
#define RETURN(type, array, value) (array)[lane] = (value)
#define SPLAT(type, scalar) ((type)(scalar))
#define IS_LIVE(live) MASK((live) >> lane & 1)
#define EACH(type, expression) (expression)
#define AT(value) (value)
#define RAISE_ALARM(p) report_bad_index()

enum { WARP = 32 };

INLINE constexpr int at_most(int a, int b) {
    return a < b ? a : b;
}
INLINE constexpr int at_least(int a, int b) {
    return a > b ? a : b;
}
INLINE constexpr idx pieces(idx whole, idx piece) {
    return QUOTIENT(whole + piece - 1, piece);
}

/* The live lanes of a hook call at `start`, a multiple of COUNT, along a coordinate of `extent`. */
template <int COUNT> INLINE lanes_t live_lanes(idx start, idx extent, bool others_live = true) {
    if (extent % COUNT == 0)
        return others_live && start < extent ? (1U << COUNT) - 1 : 0;
    return others_live ? first_lanes(extent - start, COUNT) : 0;
}

/* An ALIGNMENT beyond that of shared_memory() needs that much room to spare. */
template <class Layout, u32 ALIGNMENT = 1> INLINE Layout &shared_as() {
    static_assert(sizeof(Layout) + ALIGNMENT - 1 <= SHARED_BYTES, "too little shared memory");
    return *(Layout *)((char *)shared_memory() + -shared_address(shared_memory()) % ALIGNMENT);
}

/* COUNT values that move as one access. */
template <class T, int COUNT> union alignas(sizeof(T) * COUNT) Vector {
    T element[COUNT];
    u32 word[(sizeof(T) * COUNT + 3) / 4];
};

template <class T> INLINE T shuffle(T value, int lane) {
    u32 words[sizeof(T) / 4];
    memcpy(words, &value, sizeof value);
    UNROLL
    for (int i = 0; i < (int)sizeof(T) / 4; i++)
        words[i] = shuffle_word(words[i], lane);
    memcpy(&value, words, sizeof value);
    return value;
}

template <int COUNT, bool READ_ONLY, class T> INLINE auto load_vector(const T *p, bool live) {
    Vector<T, at_least(COUNT, 4 / sizeof(T))> vector = {};
    if constexpr (READ_ONLY && sizeof(T) * COUNT >= 4) {
        load_words_if(live, p, vector.word);
    } else if (live) {
        UNROLL
        for (int i = 0; i < COUNT; i++)
            vector.element[i] = p[i];
    }
    return vector;
}

/* Where in memory order a group of GROUP lanes has its i-th lane. */
template <i64 STRIDE, int GROUP> INLINE constexpr int slot_of(int i) {
    return STRIDE < 0 ? GROUP - 1 - i : i;
}

template <auto READ, int GROUP, bool READ_ONLY, class V, int COUNT, class T>
INLINE void load_pairs(V (&even)[COUNT], V (&odd)[COUNT], const T *p, lanes_t live) {
    UNROLL
    for (int first = 0; first < COUNT; first += GROUP) {
        const bool wanted = live >> first & 1;
        if constexpr (GROUP == 1) { /* A single pair is not known to be aligned. */
            even[first] = READ(load_vector<1, READ_ONLY>(p + 2 * first, wanted).element);
            odd[first] = READ(load_vector<1, READ_ONLY>(p + 2 * first + 1, wanted).element);
        } else {
            const auto vector = load_vector<2 * GROUP, READ_ONLY>(p + 2 * first, wanted);
            UNROLL
            for (int i = 0; i < GROUP; i++) {
                even[first + i] = READ(&vector.element[2 * i]);
                odd[first + i] = READ(&vector.element[2 * i + 1]);
            }
        }
    }
}

template <auto READ, i64 STRIDE, int GROUP, int PHASE, bool READ_ONLY, class V, int COUNT, class T>
INLINE void load_lanes(V (&pack)[COUNT], const T *p, lanes_t live) {
    if constexpr (STRIDE == 0) {
        constexpr bool is_broadcast = COUNT > 1 && READ_ONLY && sizeof(T) == 4;
        auto vector = load_vector < 1, READ_ONLY && !is_broadcast > (p, live != 0 && !is_broadcast);
        if constexpr (is_broadcast)
            load_lasting_word_if(live != 0, p, vector.word);
        UNROLL
        for (int i = 0; i < COUNT; i++)
            pack[i] = READ(vector.element);
    } else if constexpr (PHASE >= 0 && GROUP > 1) {
        V unused[COUNT];
        load_pairs<READ, GROUP, READ_ONLY>(PHASE ? unused : pack, PHASE ? pack : unused, p - PHASE,
                                           live);
    } else {
        UNROLL
        for (int first = 0; first < COUNT; first += GROUP) {
            const T *lowest = p + (first + slot_of<STRIDE, GROUP>(0)) * STRIDE;
            const auto vector = load_vector<GROUP, READ_ONLY>(lowest, live >> first & 1);
            UNROLL
            for (int i = 0; i < GROUP; i++)
                pack[first + i] = READ(&vector.element[slot_of<STRIDE, GROUP>(i)]);
        }
    }
}

template <auto WRITE, i64 STRIDE, int GROUP, class V, int COUNT, class T>
INLINE void store_lanes(const V (&pack)[COUNT], T *p, lanes_t live) {
    UNROLL
    for (int first = 0; first < COUNT; first += GROUP) {
        T *lowest = p + (first + slot_of<STRIDE, GROUP>(0)) * STRIDE;
        if constexpr (sizeof(T) * GROUP >= 4) {
            Vector<T, GROUP> vector;
            UNROLL
            for (int i = 0; i < GROUP; i++)
                WRITE(&vector.element[slot_of<STRIDE, GROUP>(i)], pack[first + i]);
            store_words_if(live >> first & 1, lowest, vector.word);
        } else if (live >> first & 1) {
            UNROLL
            for (int i = 0; i < GROUP; i++)
                WRITE(lowest + slot_of<STRIDE, GROUP>(i), pack[first + i]);
        }
    }
}

#define LOAD(pack, dtype, p, stride, width, phase, read_only, live)                                \
    load_lanes<read_##dtype, stride, width, phase, read_only>(pack, p, live)
#define LOAD_PAIRS(even, odd, dtype, p, width, read_only, live)                                    \
    load_pairs<read_##dtype, width, read_only>(even, odd, p, live)
#define STORE(pack, dtype, p, stride, width, live)                                                 \
    store_lanes<write_##dtype, stride, width>(pack, p, live)
#define LOAD_APART(pack, dtype, p, stride, live)                                                   \
    FOR_LANES (live)                                                                               \
    (pack)[lane] = read_##dtype((p) + (i64)lane * (stride))
#define STORE_APART(pack, dtype, p, stride, live)                                                  \
    FOR_LANES (live)                                                                               \
    write_##dtype((p) + (i64)lane * (stride), (pack)[lane])

INLINE vb b_not(vb a) {
    return !a;
}
INLINE vb b_where(vb condition, vb a, vb b) {
    return condition ? a : b;
}

/* The elementary functions are those of CUDA's maths library, as eager's are. */
INLINE vf v_abs(vf a) {
    return fabsf(a);
}
INLINE vf v_floor(vf a) {
    return floorf(a);
}
INLINE vf v_ceil(vf a) {
    return ceilf(a);
}
INLINE vf v_trunc(vf a) {
    return truncf(a);
}
INLINE vf v_round(vf a) {
    return rintf(a);
}
INLINE vf v_sqrt(vf a) {
    return sqrtf(a);
}
INLINE vf v_rsqrt(vf a) {
    return rsqrtf(a);
}
INLINE vf v_exp(vf a) {
    return expf(a);
}
INLINE vf v_expm1(vf a) {
    return expm1f(a);
}
INLINE vf v_log(vf a) {
    return logf(a);
}
INLINE vf v_log1p(vf a) {
    return log1pf(a);
}
INLINE vf v_sin(vf a) {
    return sinf(a);
}
INLINE vf v_cos(vf a) {
    return cosf(a);
}
INLINE vf v_atan(vf a) {
    return atanf(a);
}
INLINE vf v_tanh(vf a) {
    return tanhf(a);
}
INLINE vf v_erf(vf a) {
    return erff(a);
}
INLINE vf v_rem(vf a, vf b) {
    return fmodf(a, b);
}
INLINE vf v_pow(vf a, vf b) {
    return powf(a, b);
}
INLINE vf v_max(vf a, vf b) {
    return larger(a, b);
}
INLINE vf v_min(vf a, vf b) {
    return smaller(a, b);
}
INLINE vf v_fma(vf a, vf b, vf c) {
    return fmaf(a, b, c);
}
INLINE vf v_where(vb condition, vf a, vf b) {
    return condition ? a : b;
}
INLINE vf v_from_mask(vb a) {
    return a ? 1.0f : 0.0f;
}
INLINE vf v_round_f16(vf a) {
    return float_from_f16(f16_from_float(a));
}
INLINE vf v_round_bf16(vf a) {
    return float_from_bits(bf16_pair(0, a));
}
INLINE vf v_round_tf32(vf a) {
    return float_from_bits(tf32_bits(a));
}

/* Results that would be subnormal are zero. */
INLINE vf v_sigmoid(vf a) {
    return fast_reciprocal(1 + expf(-a));
}

/* With h = exp(x) / 2, tanh(log(1 + exp(x))) is n / (n + 1/2) where n = h^2 + h. From 20 on it
 * is 1. */
INLINE vf v_mish(vf x) {
    const float h = fast_exp2(fmaf(fminf(x, 20), 0x1.715476p0f, -1)), n = fmaf(h, h, h);
    return x * (n * fast_reciprocal(n + 0.5f));
}

#endif
