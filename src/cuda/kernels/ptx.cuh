/* Everything that only a GPU can do, one small function each. The simulator brings its own. */
#ifndef BALUN_CUDA_KERNELS_PTX_CUH
#define BALUN_CUDA_KERNELS_PTX_CUH

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(unroll count)
#define NO_UNROLL UNROLL_BY(1)

#if CLUSTER > 1
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#else
#define IN_CLUSTERS
#endif

/* Opens the kernel, promising that this many of its blocks fit on a multiprocessor. */
#define KERNEL(resident_blocks)                                                                    \
    extern "C" __global__ void IN_CLUSTERS __launch_bounds__(THREADS, resident_blocks)             \
        balun_kernel(const __grid_constant__ Args arguments)

typedef unsigned u32;
typedef unsigned long long u64;

INLINE int thread_index() {
    return (int)threadIdx.x;
}
INLINE int block_index() {
    return (int)blockIdx.x;
}
INLINE int block_count() {
    return (int)gridDim.x;
}

/* SHARED_BYTES bytes, aligned to 128. */
INLINE void *shared_memory() {
    extern __shared__ __align__(128) char block_memory[];
    return block_memory;
}

INLINE u32 shared_address(const void *p) {
    return (u32)__cvta_generic_to_shared(p);
}

/* A device assertion, as eager's: the host learns of it when it next waits for the GPU. */
INLINE void report_bad_index() {
    __assertfail("an index is out of range", "a Balun kernel", 0, "", 1);
}

/* Hides where a number came from. Addresses at constant distances from it then become immediate
 * offsets, instead of each being hoisted out of a loop into two registers. */
INLINE int opaque(int x) {
    asm volatile("" : "+r"(x));
    return x;
}

INLINE void sync_block() {
    __syncthreads();
}
INLINE void sync_warp() {
    __syncwarp();
}

/* Barrier `id`, from 1, opens once `threads` are waiting at it. */
INLINE void named_barrier_wait(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/* The `word` of another lane. The whole warp takes part. */
INLINE u32 shuffle_word(u32 word, int lane) {
    return __shfl_sync(0xffffffff, word, lane);
}

/* Predicated, so that a hook is straight-line code whose loads can all be in flight at once. The
 * words keep their values unless `live`. The memory must not change during the launch. */
INLINE void load_words_if(bool live, const void *p, u32 (&w)[1]) {
    asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.b32 %0, [%1];}"
        : "+r"(w[0])
        : "l"(p), "r"((u32)live));
}

INLINE void load_words_if(bool live, const void *p, u32 (&w)[2]) {
    asm("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.nc.v2.b32 {%0, %1}, [%2];}"
        : "+r"(w[0]), "+r"(w[1])
        : "l"(p), "r"((u32)live));
}

INLINE void load_words_if(bool live, const void *p, u32 (&w)[4]) {
    asm("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];}"
        : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
        : "l"(p), "r"((u32)live));
}

/* Likewise, for a word that many threads will want again: it stays in L1 as others stream by. */
INLINE void load_lasting_word_if(bool live, const void *p, u32 (&w)[1]) {
    asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.L1::evict_last.b32 %0, [%1];}"
        : "+r"(w[0])
        : "l"(p), "r"((u32)live));
}

INLINE void store_words_if(bool live, void *p, const u32 (&w)[1]) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2;}"
                 :
                 : "r"((u32)live), "l"(p), "r"(w[0])
                 : "memory");
}

INLINE void store_words_if(bool live, void *p, const u32 (&w)[2]) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}"
                 :
                 : "r"((u32)live), "l"(p), "r"(w[0]), "r"(w[1])
                 : "memory");
}

INLINE void store_words_if(bool live, void *p, const u32 (&w)[4]) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}"
                 :
                 : "r"((u32)live), "l"(p), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
                 : "memory");
}

/* 16 aligned bytes from global to shared memory, which arrive by the thread's next await_copies. */
INLINE void copy_async(void *to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
                 : "memory");
}

/* Likewise, but unless `live` nothing is read and zeros arrive. */
INLINE void copy_async_or_zeros(bool live, void *to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(live ? 16 : 0)
                 : "memory");
}

/* Closes a batch of the thread's copies. */
INLINE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all the closed batches but the latest PENDING. */
template <int PENDING> INLINE void await_batches() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

INLINE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* One word that another block writes, or reads, during the launch. */
INLINE u64 peek(const u64 *p) {
    u64 word;
    asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(p) : "memory");
    return word;
}

INLINE void post(u64 *p, u64 word) {
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(p), "l"(word) : "memory");
}

/* Within 2 ulps and 1 ulp. Subnormals count as zero. */
INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* NaN wins. */
INLINE float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float smaller(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

/* To nearest even. */
INLINE u32 tf32_bits(float x) {
    u32 bits = __float_as_uint(x);
#if HOPPER
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return bits;
#else
    return x != x ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
#endif
}

/* To nearest even, with `low` in the low half. */
INLINE u32 bf16_pair(float low, float high) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

INLINE u32 f16_pair(float low, float high) {
    u32 bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

#define NATIVE_HALF_CONVERSIONS
#define NATIVE_BF16_ROUNDING

INLINE float float_from_f16(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

INLINE unsigned short f16_from_float(float value) {
    return (unsigned short)f16_pair(value,
                                    0); /* The form for one value has a quarter of the rate. */
}

INLINE unsigned short bf16_from_float(float value) {
    return (unsigned short)bf16_pair(value, 0);
}

/* Tensor-core fragments. With g = lane / 4 and t = lane % 4, and a word holding one TF32 or two
 * half-precision values, a lane has:
 *
 *     a   (row, word of k):  (g, t)   (g + 8, t)    (g, t + 4)   (g + 8, t + 4)
 *     b   (word of k, col):  (t, g)   (t + 4, g)
 *     d   (row, col):        (g, 2t)  (g, 2t + 1)   (g + 8, 2t)  (g + 8, 2t + 1)
 *
 * The sums are truncated, not rounded. */
#define MMA(type, k)                                                                               \
    INLINE void mma_##type(float(&d)[4], const u32(&a)[4], u32 b0, u32 b1) {                       \
        asm("mma.sync.aligned.m16n8k" #k ".row.col.f32." #type "." #type ".f32 "                   \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                       \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                       \
    }

MMA(tf32, 8)
MMA(bf16, 16)
MMA(f16, 16)

/* Lane 8i + r points at the 16 bytes of row r of matrix i. words[i] becomes word t of its row g. */
INLINE void load_matrices(u32 (&words)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* Likewise, but words[i] becomes halfword g of its rows 2t and 2t + 1. */
INLINE void load_matrices_transposed(u32 (&words)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

#if HOPPER

/* A phase ends when all its arrivals, and all the bytes that they announced, have come. */
INLINE void mbarrier_init(u64 *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(shared_address(barrier)), "r"(arrivals)
                 : "memory");
}

INLINE void mbarrier_arrive(u64 *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
                 : "memory");
}

INLINE void mbarrier_arrive_expecting(u64 *barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}

/* What other blocks have sent needs the wider scope. */
#if CLUSTER > 1
#define ACQUIRE_SCOPE "cluster"
#else
#define ACQUIRE_SCOPE "cta"
#endif

/* Waits until the current phase's parity is not `parity`, so 1 passes on a fresh barrier. */
INLINE void mbarrier_wait(u64 *barrier, int parity) {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.acquire." ACQUIRE_SCOPE
                 ".shared::cta.b64 done, [%0], %1; @!done bra again;}"
                 :
                 : "r"(shared_address(barrier)), "r"(parity)
                 : "memory");
}

/* Lets bulk copies and wgmma see this thread's earlier writes to shared memory. */
INLINE void fence_for_async_readers() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Global to shared. Addresses and size are multiples of 16. */
INLINE void bulk_load(void *to, const void *from, int bytes, u64 *barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
}

INLINE void sync_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* Writes to the same place in block `rank` of the cluster, and counts 4 bytes on its barrier. */
INLINE void send_to_block(int rank, float *to, float value, u64 *barrier) {
    asm volatile("{.reg .b32 to, barrier;"
                 "mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 barrier, %2, %3;"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 "
                 "[to], %1, [barrier];}"
                 :
                 : "r"(shared_address(to)), "f"(value), "r"(shared_address(barrier)), "r"(rank)
                 : "memory");
}

/* A warpgroup hands registers back, or takes them. */
template <int COUNT> INLINE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> INLINE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* An unswizzled operand whose column n has the 16 bytes of k-half h at start + h * half_bytes +
 * n * 16. Adding i to a descriptor moves it 16 i bytes on. */
INLINE u64 matrix_descriptor(const void *start, int half_bytes) {
    return (shared_address(start) & 0x3ffff) >> 4 | (u64)(half_bytes >> 4) << 16 | 8ULL << 32;
}

/* An operand in lines of 128 bytes, which start at a multiple of 1024 and in which group g of 16
 * bytes lies at g ^ line % 8. A line is a column's k. In a transposed operand it is 64 columns of
 * one k, and the next 64 are `panel_bytes` on. */
INLINE u64 swizzled_descriptor(const void *start, int panel_bytes) {
    return (shared_address(start) & 0x3ffff) >> 4 | (u64)(panel_bytes >> 4) << 16 | 64ULL << 32 |
           1ULL << 62;
}

/* A fence goes between other uses of a wgmma's registers and the wgmma; a commit and a wait go
 * between it and their next use. */
INLINE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
INLINE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving uses of these registers across a fence or a wait. */
template <int COUNT> INLINE void pin(float (&registers)[COUNT]) {
    UNROLL
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(registers[i])::"memory");
}

template <int COUNT> INLINE void pin(u32 (&registers)[COUNT]) {
    UNROLL
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+r"(registers[i])::"memory");
}

#define FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define SIXTEEN(i) FOUR(i), FOUR((i) + 4), FOUR((i) + 8), FOUR((i) + 12)
#define SUMS_8 FOUR(0), FOUR(4)
#define SUMS_16 SIXTEEN(0)
#define SUMS_32 SUMS_16, SIXTEEN(16)
#define SUMS_48 SUMS_32, SIXTEEN(32)
#define SUMS_64 SUMS_48, SIXTEEN(48)
#define SUMS_96 SUMS_64, SIXTEEN(64), SIXTEEN(80)
#define SUMS_128 SUMS_96, SIXTEEN(96), SIXTEEN(112)
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32                                                                                   \
    NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48                                                                                   \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64                                                                                   \
    NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_96                                                                                   \
    NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"    \
             ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_128                                                                                  \
    NAMES_96                                                                                       \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108"                   \
    ", %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122"         \
    ", %123, %124, %125, %126, %127"

/* 64 rows, 16 to a warp, by twice as many columns as d has elements. Each four of d are the
 * fragment of 8 columns. The strings name the operands that follow d. */
#define WGMMA(type, k, tail, count, columns, a_and_b, flag)                                        \
    INLINE void wgmma_##type(float(&d)[count], const u32(&a)[4], u64 b, bool accumulate) {         \
        asm volatile("{.reg .pred p; setp.ne.u32 p, " flag ", 0; wgmma.mma_async.sync.aligned"     \
                     ".m64n" #columns "k" #k ".f32." #type "." #type " {" NAMES_##count            \
                     "}, " a_and_b ", p, " tail ";}"                                               \
                     : SUMS_##count                                                                \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((u32)accumulate));  \
    }
#define WGMMAS(...)                                                                                \
    WGMMA(tf32, 8, "1, 1", __VA_ARGS__)                                                            \
    WGMMA(bf16, 16, "1, 1, 0", __VA_ARGS__) WGMMA(f16, 16, "1, 1, 0", __VA_ARGS__)

WGMMAS(8, 16, "{%8, %9, %10, %11}, %12", "%13")
WGMMAS(16, 32, "{%16, %17, %18, %19}, %20", "%21")
WGMMAS(32, 64, "{%32, %33, %34, %35}, %36", "%37")
WGMMAS(48, 96, "{%48, %49, %50, %51}, %52", "%53")
WGMMAS(64, 128, "{%64, %65, %66, %67}, %68", "%69")
WGMMAS(96, 192, "{%96, %97, %98, %99}, %100", "%101")

/* Likewise with both operands in shared memory. */
#define WGMMA_FROM_SHARED(count, columns, a_and_b)                                                 \
    INLINE void wgmma_tf32_from_shared(float(&d)[count], u64 a, u64 b) {                           \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns                                  \
                     "k8.f32.tf32.tf32 {" NAMES_##count "}, " a_and_b ", 1, 1, 1;"                 \
                     : SUMS_##count                                                                \
                     : "l"(a), "l"(b));                                                            \
    }

WGMMA_FROM_SHARED(48, 96, "%48, %49")
WGMMA_FROM_SHARED(96, 192, "%96, %97")

/* And for float16 or bfloat16, of which either operand may be transposed. */
#define WGMMA_HALF_AS(type, count, columns, rest)                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." #type "." #type           \
                 " {" NAMES_##count "}, " rest ";"                                                 \
                 : SUMS_##count                                                                    \
                 : "l"(a), "l"(b), "n"((int)A_IS_TRANSPOSED), "n"((int)B_IS_TRANSPOSED))
#define WGMMA_HALF(count, columns, rest)                                                           \
    template <bool F16, bool A_IS_TRANSPOSED, bool B_IS_TRANSPOSED>                                \
    INLINE void wgmma_half_from_shared(float(&d)[count], u64 a, u64 b) {                           \
        if constexpr (F16)                                                                         \
            WGMMA_HALF_AS(f16, count, columns, rest);                                              \
        else                                                                                       \
            WGMMA_HALF_AS(bf16, count, columns, rest);                                             \
    }

WGMMA_HALF(64, 128, "%64, %65, 1, 1, 1, %66, %67")
WGMMA_HALF(128, 256, "%128, %129, 1, 1, 1, %130, %131")

#endif
#endif
