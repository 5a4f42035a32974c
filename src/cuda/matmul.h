/* What the files that schedule contractions share. */
#ifndef BALUN_CUDA_MATMUL_H
#define BALUN_CUDA_MATMUL_H

#include "cuda/schedule.h"
#include "plan/contraction.h"

/* How the tensor cores take the operands: see kernels/split.cuh. */
typedef enum Format { FORMAT_BF16X6, FORMAT_TF32, FORMAT_BF16, FORMAT_F16 } Format;

static inline bool is_half(Format format) {
    return format == FORMAT_BF16 || format == FORMAT_F16;
}

typedef struct Matmul {
    const Gpu *gpu;
    Schedule *schedule;
    const Kernel *kernel;
    Product product;
    int64_t batch, m, n, k;
    bool a_along_k, b_along_k; /* Whether each operand is more contiguous along k than its rows. */
    Format format;
    bool on_wgmma; /* Whether a variant that has the choice uses wgmma. */
} Matmul;

/* An operand as kernels/pack.cu lays it out. */
typedef struct Packing {
    Node *operand;
    Axes rows, taps, k;
    int tile, groups;
    bool along_k;
} Packing;

/* Adds the launch that packs an operand, and returns its buffer. */
int pack_operand(const Matmul *matmul, Packing packing);

/* The elements of k in the 16 bytes of a group, and the bytes of all its planes. */
static inline int group_k(const Matmul *matmul) {
    return matmul->format == FORMAT_TF32 ? 4 : 8;
}
static inline int group_bytes(const Matmul *matmul) {
    return matmul->format == FORMAT_BF16X6 ? 48 : 16;
}

static inline const char *format_name(const Matmul *matmul) {
    static const char *const names[] = {"bf16x6", "TF32", "bfloat16", "float16"};
    return names[matmul->format];
}

/* A launch with the constants BATCH, M, N, K and FORMAT. */
Emitter *start_product(const Matmul *matmul);

/* For load(args, batch, row, k, live, float[lanes]), with lanes along k or else along the rows. */
Frame operand_frame(const Matmul *matmul, Axes rows, bool along_k, int lanes);
void emit_factor(Emitter *emitter, const Matmul *matmul, const char *name, Node *operand, Axes rows,
                 bool along_k);

/* store(args, batch, m, n, live, float[lanes]) */
void emit_product_store(Emitter *emitter, const Matmul *matmul, int lanes);

int64_t count_tiles(const Matmul *matmul, int tile_m, int tile_n);

/* Whether packing an operand would spell out its windows or broadcasts, and so multiply its size.
 */
bool swells_when_packed(const Matmul *matmul, const Node *operand, int64_t rows);

/* The general form, which suits any product. */
void schedule_mma(const Matmul *matmul);

/* These return false, having done nothing, if the contraction does not suit them. */
bool schedule_patches(const Matmul *matmul, bool even_if_small);
bool schedule_stencil(const Matmul *matmul);
bool schedule_half(const Matmul *matmul);
bool schedule_convolution(const Matmul *matmul);

#endif
