/* What a kernel compiled for the simulator calls: the instructions behind ptx.cuh. This includes
 * nothing, because every kernel parses it. */
#ifndef BALUN_SIMULATOR_INSTRUCTIONS_H
#define BALUN_SIMULATOR_INSTRUCTIONS_H

#ifdef __cplusplus
extern "C" {
#endif

typedef unsigned u32;
typedef unsigned long long u64;

/* A compiled kernel exports one, as balun_kernel. */
typedef struct SimulatedKernel {
    void (*body)(const void *arguments);
    int argument_bytes, threads, cluster, resident_blocks;
} SimulatedKernel;

/* Of the thread that is running. */
typedef struct ThreadPlace {
    int thread, block, blocks;
    char *shared;
} ThreadPlace;

extern ThreadPlace sim_place;

void sim_assertion(const char *message);
void sim_sync_warp(void);
void sim_sync_cluster(void);
void sim_barrier(int id, int threads); /* 0 threads means the whole block. */
u32 sim_shuffle(u32 word, int lane);
void sim_set_registers(int count, int grows);

void sim_load(void *to, const void *global, int bytes);
void sim_store(void *global, const void *from, int bytes);
void sim_copy_async(void *shared, const void *global, int live);
void sim_commit_copies(void);
void sim_await_batches(int pending);
u64 sim_peek(const u64 *global);
void sim_post(u64 *global, u64 word);
u32 sim_shared_address(const void *shared);

void sim_mbarrier_init(u64 *barrier, int arrivals);
void sim_mbarrier_arrive(u64 *barrier, int bytes);
void sim_mbarrier_wait(u64 *barrier, int parity);
void sim_fence_async(void);
void sim_bulk_load(void *shared, const void *global, int bytes, u64 *barrier);
void sim_send(int rank, float *shared, float value, u64 *barrier);

typedef enum OperandType { OPERAND_TF32, OPERAND_BF16, OPERAND_F16 } OperandType;

void sim_load_matrices(u32 *words, const void *row, int transposed);
void sim_mma(OperandType type, float *d, const u32 *a, u32 b0, u32 b1);
void sim_wgmma(OperandType type, float *d, int count, const u32 *a, u64 b, int accumulate);
void sim_wgmma_from_shared(OperandType type, float *d, int count, u64 a, int a_transposed, u64 b,
                           int b_transposed);
void sim_wgmma_fence(void);
void sim_wgmma_commit(void);
void sim_wgmma_wait(int pending);

#ifdef __cplusplus
}
#endif
#endif
