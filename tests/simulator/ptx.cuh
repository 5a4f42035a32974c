/* Stands in for src/cuda/kernels/ptx.cuh, which says what each function does. It comes ahead of a
 * kernel's text and has the same guard, so the compiler skips the real one. */
#ifndef BALUN_CUDA_KERNELS_PTX_CUH
#define BALUN_CUDA_KERNELS_PTX_CUH

#include "instructions.h"

#define INLINE inline
#define UNROLL
#define UNROLL_BY(count)
#define NO_UNROLL

#define KERNEL(resident_blocks)                                                                    \
    static void kernel_body(const Args &arguments);                                                \
    extern "C" __attribute__((visibility("default"))) const SimulatedKernel balun_kernel = {       \
        [](const void *arguments) { kernel_body(*(const Args *)arguments); }, sizeof(Args),        \
        THREADS, CLUSTER, resident_blocks};                                                        \
    static void kernel_body(const Args &arguments)

/* <math.h> would take longer to parse than a kernel does to compile. */
extern "C" {
#define UNARY(name)                                                                                \
    double name(double) noexcept;                                                                  \
    float name##f(float) noexcept
#define BINARY(name)                                                                               \
    double name(double, double) noexcept;                                                          \
    float name##f(float, float) noexcept
UNARY(fabs);
UNARY(floor);
UNARY(ceil);
UNARY(trunc);
UNARY(rint);
UNARY(sqrt);
UNARY(exp);
UNARY(exp2);
UNARY(expm1);
UNARY(log);
UNARY(log1p);
UNARY(sin);
UNARY(cos);
UNARY(atan);
UNARY(tanh);
UNARY(erf);
BINARY(fmod);
BINARY(pow);
BINARY(fmin);
BINARY(fmax);
BINARY(copysign);
#undef UNARY
#undef BINARY
float fmaf(float, float, float) noexcept;
void *memcpy(void *, const void *, decltype(sizeof 0)) noexcept;
}

INLINE float rsqrtf(float x) {
    return 1 / sqrtf(x);
}

INLINE int thread_index() {
    return sim_place.thread;
}
INLINE int block_index() {
    return sim_place.block;
}
INLINE int block_count() {
    return sim_place.blocks;
}
INLINE void *shared_memory() {
    return sim_place.shared;
}
INLINE u32 shared_address(const void *p) {
    return sim_shared_address(p);
}

INLINE void report_bad_index() {
    sim_assertion("an index is out of range");
}

INLINE int opaque(int x) {
    return x;
}

INLINE void sync_block() {
    sim_barrier(0, 0);
}
INLINE void sync_warp() {
    sim_sync_warp();
}
INLINE void named_barrier_wait(int id, int threads) {
    sim_barrier(id, threads);
}
INLINE u32 shuffle_word(u32 word, int lane) {
    return sim_shuffle(word, lane);
}

template <int COUNT> INLINE void load_words_if(bool live, const void *p, u32 (&w)[COUNT]) {
    static_assert(COUNT == 1 || COUNT == 2 || COUNT == 4, "no such load");
    if (live)
        sim_load(w, p, sizeof w);
}

INLINE void load_lasting_word_if(bool live, const void *p, u32 (&w)[1]) {
    load_words_if(live, p, w);
}

template <int COUNT> INLINE void store_words_if(bool live, void *p, const u32 (&w)[COUNT]) {
    static_assert(COUNT == 1 || COUNT == 2 || COUNT == 4, "no such store");
    if (live)
        sim_store(p, w, sizeof w);
}

INLINE void copy_async(void *to, const void *from) {
    sim_copy_async(to, from, true);
}
INLINE void copy_async_or_zeros(bool live, void *to, const void *from) {
    sim_copy_async(to, from, live);
}
INLINE void commit_copies() {
    sim_commit_copies();
}
template <int PENDING> INLINE void await_batches() {
    sim_await_batches(PENDING);
}
INLINE void await_copies() {
    sim_commit_copies();
    sim_await_batches(0);
}

INLINE u64 peek(const u64 *p) {
    return sim_peek(p);
}
INLINE void post(u64 *p, u64 word) {
    sim_post(p, word);
}

INLINE float flushed(float x) {
    return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x;
}
INLINE float fast_exp2(float x) {
    return flushed(exp2f(x));
}
INLINE float fast_reciprocal(float x) {
    return flushed(1 / flushed(x));
}
INLINE float larger(float a, float b) {
    return a != a || b != b ? a + b : fmaxf(a, b);
}
INLINE float smaller(float a, float b) {
    return a != a || b != b ? a + b : fminf(a, b);
}

INLINE u32 tf32_bits(float x) {
    const u32 bits = __builtin_bit_cast(u32, x);
    return x != x ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
}

INLINE u32 bf16_bits(float x) {
    const u32 bits = __builtin_bit_cast(u32, x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE u32 bf16_pair(float low, float high) {
    return bf16_bits(low) | bf16_bits(high) << 16;
}

INLINE unsigned short f16_from_float(float value); /* Of scalar.h. */

INLINE u32 f16_pair(float low, float high) {
    return f16_from_float(low) | (u32)f16_from_float(high) << 16;
}

INLINE void mma_tf32(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    sim_mma(OPERAND_TF32, d, a, b0, b1);
}

INLINE void mma_bf16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    sim_mma(OPERAND_BF16, d, a, b0, b1);
}

INLINE void mma_f16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    sim_mma(OPERAND_F16, d, a, b0, b1);
}

INLINE void load_matrices_transposed(u32 (&words)[4], const void *row) {
    sim_load_matrices(words, row, true);
}

INLINE void load_matrices(u32 (&words)[4], const void *row) {
    sim_load_matrices(words, row, false);
}

#if SIMULATING_HOPPER

INLINE void mbarrier_init(u64 *barrier, int arrivals) {
    sim_mbarrier_init(barrier, arrivals);
}
INLINE void mbarrier_arrive(u64 *barrier) {
    sim_mbarrier_arrive(barrier, 0);
}
INLINE void mbarrier_arrive_expecting(u64 *barrier, int bytes) {
    sim_mbarrier_arrive(barrier, bytes);
}
INLINE void mbarrier_wait(u64 *barrier, int parity) {
    sim_mbarrier_wait(barrier, parity);
}
INLINE void fence_for_async_readers() {
    sim_fence_async();
}

INLINE void bulk_load(void *to, const void *from, int bytes, u64 *barrier) {
    sim_bulk_load(to, from, bytes, barrier);
}

INLINE void sync_cluster() {
    sim_sync_cluster();
}

INLINE void send_to_block(int rank, float *to, float value, u64 *barrier) {
    sim_send(rank, to, value, barrier);
}

template <int COUNT> INLINE void shrink_registers() {
    sim_set_registers(COUNT, false);
}
template <int COUNT> INLINE void grow_registers() {
    sim_set_registers(COUNT, true);
}

INLINE u64 matrix_descriptor(const void *start, int half_bytes) {
    return (shared_address(start) & 0x3ffff) >> 4 | (u64)(half_bytes >> 4) << 16 | 8ULL << 32;
}

INLINE u64 swizzled_descriptor(const void *start, int panel_bytes) {
    return (shared_address(start) & 0x3ffff) >> 4 | (u64)(panel_bytes >> 4) << 16 | 64ULL << 32 |
           1ULL << 62;
}

INLINE void wgmma_fence() {
    sim_wgmma_fence();
}
INLINE void wgmma_commit() {
    sim_wgmma_commit();
}
template <int PENDING> INLINE void wgmma_wait() {
    sim_wgmma_wait(PENDING);
}
template <class T, int COUNT> INLINE void pin(T (&)[COUNT]) {}

template <int COUNT>
INLINE void wgmma_tf32(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate) {
    sim_wgmma(OPERAND_TF32, d, COUNT, a, b, accumulate);
}

template <int COUNT> INLINE void wgmma_tf32_from_shared(float (&d)[COUNT], u64 a, u64 b) {
    sim_wgmma_from_shared(OPERAND_TF32, d, COUNT, a, false, b, false);
}

template <bool F16, bool A_IS_TRANSPOSED, bool B_IS_TRANSPOSED, int COUNT>
INLINE void wgmma_half_from_shared(float (&d)[COUNT], u64 a, u64 b) {
    sim_wgmma_from_shared(F16 ? OPERAND_F16 : OPERAND_BF16, d, COUNT, a, A_IS_TRANSPOSED, b,
                          B_IS_TRANSPOSED);
}

template <int COUNT>
INLINE void wgmma_f16(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate) {
    sim_wgmma(OPERAND_F16, d, COUNT, a, b, accumulate);
}

template <int COUNT>
INLINE void wgmma_bf16(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate) {
    sim_wgmma(OPERAND_BF16, d, COUNT, a, b, accumulate);
}

#endif
#endif
