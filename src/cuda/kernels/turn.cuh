/* Turns a warpgroup's sums, 64 positions by some filters, through shared memory, so that a warp
 * stores all 64 positions of a filter at once. Straight from the fragments it would store 16, and
 * on rows that are not aligned most sectors would be written in parts, which costs L2 dearly.
 *
 * PAIRED, a lane then has positions 2 lane and 2 lane + 1, and the store hook's two lanes run along
 * them. Otherwise it has lane and lane + 32, and the hook's four lanes run along the filters. */
#ifndef BALUN_CUDA_KERNELS_TURN_CUH
#define BALUN_CUDA_KERNELS_TURN_CUH

INLINE int turned_position(int which) {
    return PAIRED ? thread_index() % WARP * 2 + which : thread_index() % WARP + which * WARP;
}

template <int COUNT> struct Turntable {
    static constexpr int OWNED = COUNT / 16; /* Groups of four filters, for each warp. */
    typedef Vector<float, 4> Share[OWNED][2];

    /* Even positions, then odd ones. The gaps keep every access free of bank conflicts. */
    Vector<float, 4> groups[COUNT / 4][70];

    static INLINE int slot(int position) { return position % 2 * 36 + position / 2; }
    static INLINE int first_own_filter() { return thread_index() / WARP % 4 * 4 * OWNED; }

    INLINE void put(const float *sums) {
        const int lane = thread_index() % WARP,
                  position = thread_index() / WARP % 4 * 16 + lane / 4;
        UNROLL
        for (int i = 0; i < COUNT / 2; i += 2) {
            auto &group = groups[i / 4 * 2 + lane % 4 / 2][slot(position) + i % 4 * 2];
            *(Vector<float, 2> *)&group.element[lane % 2 * 2] = {{sums[i], sums[i + 1]}};
        }
    }

    /* After a barrier. */
    INLINE void take(Share &share) const {
        UNROLL
        for (int i = 0; i < 2 * OWNED; i++)
            share[i / 2][i % 2] =
                groups[first_own_filter() / 4 + i / 2][slot(turned_position(i % 2))];
    }

    /* Calls store_at(filter, live, values) for one of a lane's positions, or PAIRED for both. */
    template <class Store>
    static INLINE void store_share(const Share &share, int which, idx first_filter, lanes_t live,
                                   Store store_at) {
        first_filter += opaque(first_own_filter());
        UNROLL
        for (int i = 0; i < 4 * OWNED; i += PAIRED ? 1 : 4) {
            const idx filter = first_filter + i;
            const float pair[2] = {share[i / 4][0].element[i % 4], share[i / 4][1].element[i % 4]};
            if (PAIRED)
                store_at(filter, FILTERS % TILE_FILTERS == 0 || filter < FILTERS ? live : 0, pair);
            else
                store_at(filter, FILTERS % TILE_FILTERS ? live_lanes<4>(filter, FILTERS) : 15,
                         share[i / 4][which].element);
        }
    }
};

#endif
