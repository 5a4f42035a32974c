/* A ring of STAGES buffers in shared memory, which producers fill and consumers drain in turn. */
#ifndef BALUN_CUDA_KERNELS_RING_CUH
#define BALUN_CUDA_KERNELS_RING_CUH

enum { WARPGROUP = 4 * WARP };

struct Ring {
    u64 full[STAGES], empty[STAGES];

    /* By one thread, before a barrier. */
    INLINE void init(int producers, int consumers) {
        for (int stage = 0; stage < STAGES; stage++) {
            mbarrier_init(&full[stage], producers);
            mbarrier_init(&empty[stage], consumers);
        }
    }
};

/* One thread's place in the ring. */
struct Cursor {
    int stage = 0, lap = 0;

    INLINE void await_empty(Ring &ring) const { mbarrier_wait(&ring.empty[stage], lap ^ 1); }
    INLINE void await_full(Ring &ring) const { mbarrier_wait(&ring.full[stage], lap); }

    INLINE void advance() {
        lap ^= stage == STAGES - 1;
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
};

#endif
