/* Operands as the tensor cores take them, in the FORMAT that cuda/matmul.h names.
 *
 * Float32 products run on bfloat16 tensor cores. An operand is cut into three planes whose sum is
 * exactly the operand, and the six largest of the nine products are formed. The other three come
 * to under 2^-23 of the whole, with no bias. The other formats have one plane. */
#ifndef BALUN_CUDA_KERNELS_SPLIT_CUH
#define BALUN_CUDA_KERNELS_SPLIT_CUH

enum { HIGH, MIDDLE, LOW, PLANES };
enum { PRODUCTS = 6 };

enum { FORMAT_BF16X6, FORMAT_TF32, FORMAT_BF16, FORMAT_F16 };
constexpr bool IS_SPLIT = FORMAT == FORMAT_BF16X6, IS_TF32 = FORMAT == FORMAT_TF32;
constexpr int USED_PLANES = IS_SPLIT ? PLANES : 1, USED_PRODUCTS = IS_SPLIT ? PRODUCTS : 1;

/* Smallest first, because the tensor cores truncate each sum. */
INLINE constexpr int plane_of_a(int product) {
    return !IS_SPLIT ? 0 : product == 0 ? LOW : product == 2 || product == 3 ? MIDDLE : HIGH;
}

INLINE constexpr int plane_of_b(int product) {
    return !IS_SPLIT ? 0 : product == 1 ? LOW : product == 2 || product == 4 ? MIDDLE : HIGH;
}

/* An infinity or NaN goes to the low plane, with its sign alone in the high one. The low plane
 * meets only the other operand's high plane, which has that operand's sign and is zero only when
 * it is, so the product is the infinity or NaN that it should be. */
INLINE void split_pair(float first, float second, u32 (&planes)[PLANES]) {
    float high[2], middle[2], rest[2];
    UNROLL
    for (int i = 0; i < 2; i++) {
        const float x = i ? second : first;
        const bool finite = fabsf(x) < INFINITE;
        high[i] = finite ? float_from_bits(bits_of_float(x) & 0xffff0000) : copysignf(1, x);
        rest[i] = x - high[i];
        middle[i] = finite ? rest[i] : 0;
    }
    planes[HIGH] = bits_of_float(high[0]) >> 16 | bits_of_float(high[1]);
    planes[MIDDLE] = bf16_pair(middle[0], middle[1]);
    planes[LOW] = bf16_pair(rest[0] - float_from_bits(planes[MIDDLE] << 16),
                            rest[1] - float_from_bits(planes[MIDDLE] & 0xffff0000));
}

/* A word of each plane, in any format but TF32. */
INLINE void encode_pair(float first, float second, u32 (&planes)[PLANES]) {
    if constexpr (IS_SPLIT)
        split_pair(first, second, planes);
    else
        planes[0] = FORMAT == FORMAT_F16 ? f16_pair(first, second) : bf16_pair(first, second);
}

/* Dead lanes load anything, and must add nothing to a sum. */
template <int COUNT> INLINE void zero_from(idx k, idx end, float (&values)[COUNT]) {
    UNROLL
    for (int i = 0; i < COUNT; i++)
        values[i] = k + i < end ? values[i] : 0;
}

/* Sixteen bytes of consecutive k, in each plane. */
typedef Vector<u32, 4> Group;
constexpr int GROUP_K = IS_TF32 ? 4 : 8;

INLINE void encode_group(idx k, idx end, float (&x)[GROUP_K], Group (&planes)[USED_PLANES]) {
    zero_from(k, end, x);
    UNROLL
    for (int word = 0; word < 4; word++) {
        u32 parts[PLANES] = {tf32_bits(x[word])};
        if constexpr (!IS_TF32)
            encode_pair(x[word * GROUP_K / 4], x[(word + 1) * GROUP_K / 4 - 1], parts);
        UNROLL
        for (int plane = 0; plane < USED_PLANES; plane++)
            planes[plane].word[word] = parts[plane];
    }
}

INLINE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    (IS_TF32 ? mma_tf32 : FORMAT == FORMAT_F16 ? mma_f16 : mma_bf16)(d, a, b0, b1);
}

#if HOPPER
/* Adds to d. */
template <int COUNT> INLINE void wgmma(float (&d)[COUNT], const u32 (&a)[4], u64 b) {
    if constexpr (IS_TF32)
        wgmma_tf32(d, a, b, true);
    else if constexpr (FORMAT == FORMAT_F16)
        wgmma_f16(d, a, b, true);
    else
        wgmma_bf16(d, a, b, true);
}
#endif

#endif
