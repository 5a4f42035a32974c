/* A recurrence over [STEPS, ROWS, WIDTH] whose weights and states stay on chip throughout.
 *
 * Rows are independent. Each is done by SLICES blocks, a slice of the columns each: a cluster,
 * unless the cell has no gates and so nothing to exchange. PARTS lanes share OWNED columns, each
 * lane multiplying by its part of k. Adding up the parts leaves each lane with one column, whose
 * states it carries and whose operand it sends to every block.
 *
 * A thread's weights come in quads of four k. The first REGISTER_QUADS live in registers, the next
 * SHARED_QUADS in shared memory, and any others are fetched again at each step. */

constexpr int SLICE = THREADS / PARTS * OWNED;
constexpr int K_QUADS = pieces(WIDTH, 4 * PARTS), COPIES = PARTS / OWNED;
constexpr int OPERAND = GATES ? at_least(K_QUADS * 4 * PARTS, SLICES *SLICE) : 4;

typedef Vector<float, 4> Quad;

struct Shared {
    alignas(16) float operand[2][OPERAND]; /* Exchanges alternate, so each needs only one wait. */
    u64 arrived[2];
    Quad weights[at_least(SHARED_QUADS * THREADS, 1)];
};

struct Worker {
    const Args *args;
    Shared &shared;
    const int part = thread_index() % PARTS;
    const idx first_column = (idx)(block_index() % SLICES) * SLICE + thread_index() / PARTS * OWNED;
    const idx column = first_column + part / COPIES;
    const bool live = column < WIDTH;
    Quad weights[at_least(REGISTER_QUADS, 1)];
    u32 exchanges = 0;

    /* Quads are numbered by gate, then along k, then by column. */
    INLINE Quad fetch_quad(int number) const {
        const idx k = 4 * (number / OWNED % K_QUADS * PARTS + part);
        const idx owned = first_column + number % OWNED;
        const lanes_t wanted = live_lanes<4>(k, WIDTH, owned < WIDTH);
        Quad quad = {};
        load_weight(args, number / (OWNED * K_QUADS), k, owned, wanted, quad.element);
        UNROLL
        for (int i = 0; i < 4; i++)
            quad.element[i] = wanted >> i & 1 ? quad.element[i] : 0;
        return quad;
    }

    INLINE Quad quad(int number) const {
        if (number < REGISTER_QUADS)
            return weights[number];
        if (number < REGISTER_QUADS + SHARED_QUADS)
            return shared.weights[(number - REGISTER_QUADS) * THREADS + thread_index()];
        return fetch_quad(number);
    }

    INLINE void set_up() {
        UNROLL
        for (int i = 0; i < REGISTER_QUADS; i++)
            weights[i] = fetch_quad(i);
        for (int i = 0; i < SHARED_QUADS; i++)
            shared.weights[i * THREADS + thread_index()] = fetch_quad(REGISTER_QUADS + i);
        for (int i = thread_index(); i < 2 * OPERAND; i += THREADS)
            shared.operand[i / OPERAND][i % OPERAND] = 0;
#if CLUSTER > 1
        if (thread_index() < 2)
            mbarrier_init(&shared.arrived[thread_index()], 1);
        sync_cluster();
#else
        sync_block();
#endif
    }

    /* Every warp sends, dead columns too. So nobody can start on the exchange after next, which
     * reuses this buffer, until all have finished reading it. */
    INLINE void send(float value) {
        float *to = &shared.operand[exchanges % 2][column];
#if CLUSTER > 1
        u64 *arrived = &shared.arrived[exchanges % 2];
        UNROLL
        for (int rank = 0; rank < CLUSTER; rank += COPIES)
            if (rank + part % COPIES < CLUSTER)
                send_to_block(rank + part % COPIES, to, live ? value : 0, arrived);
        if (thread_index() == 0)
            mbarrier_arrive_expecting(arrived, SLICES * SLICE * sizeof(float));
#else
        if (part % COPIES == 0)
            *to = live ? value : 0;
#endif
    }

    INLINE const Quad *receive() {
#if CLUSTER > 1
        mbarrier_wait(&shared.arrived[exchanges % 2], exchanges / 2 % 2);
#else
        sync_block();
#endif
        return (const Quad *)shared.operand[exchanges++ % 2];
    }

    /* While a lane has several columns, each exchange also halves their number. */
    INLINE float add_parts(float (&sums)[OWNED]) const {
        const int lane = thread_index() % WARP;
        UNROLL
        for (int gap = PARTS / 2; gap > 0; gap /= 2) {
            const int kept = gap / COPIES;
            const bool upper = kept && part & gap;
            UNROLL
            for (int i = 0; i < at_least(OWNED / 2, 1); i++) {
                if (i >= at_least(kept, 1))
                    continue;
                const float low = sums[i], high = sums[i + kept];
                sums[i] = (upper ? high : low) + shuffle(upper ? low : high, lane ^ gap);
            }
        }
        return sums[0];
    }

    INLINE float gate(int number, const Quad *operand) const {
        float sums[OWNED][2] = {}, totals[OWNED];
        UNROLL
        for (int along = 0; along < K_QUADS; along++) {
            const Quad x = operand[along * PARTS + part];
            UNROLL
            for (int owned = 0; owned < OWNED; owned++) {
                const Quad w = quad((number * K_QUADS + along) * OWNED + owned);
                UNROLL
                for (int i = 0; i < 4; i++)
                    sums[owned][i % 2] = fmaf(x.element[i], w.element[i], sums[owned][i % 2]);
            }
        }
        UNROLL
        for (int owned = 0; owned < OWNED; owned++)
            totals[owned] = sums[owned][0] + sums[owned][1];
        return add_parts(totals);
    }

    INLINE void run(idx row) {
        float params[STATES + FEEDS + GATES], upcoming[FEEDS + 1];
        const auto fetch_feeds = [&](idx step) {
            UNROLL
            for (int feed = 0; feed < FEEDS; feed++)
                load_feed(args, feed, step, row, column, live && step < STEPS, &upcoming[feed]);
        };
        const auto store_step = [&](idx step) {
            store(args, step, row, column, live && step >= 0 && part % COPIES == 0, params);
        };
        UNROLL
        for (int state = 0; state < STATES; state++)
            load_initial(args, state, row, column, live, &params[state]);
        fetch_feeds(0);

        NO_UNROLL
        for (idx step = 0; step < STEPS; step++) {
            UNROLL
            for (int feed = 0; feed < FEEDS; feed++)
                params[STATES + feed] = upcoming[feed];
            /* Memory is dealt with while the operand is on its way. */
            if (STAGES > 0)
                send(cell_operand(0, params));
            fetch_feeds(step + 1);
            store_step(step - 1);
            UNROLL
            for (int stage = 0; stage < STAGES; stage++) {
                if (stage > 0)
                    send(cell_operand(stage, params));
                const Quad *operand = receive();
                UNROLL
                for (int number = 0; number < GATES; number++)
                    if (number >= (STAGE_START(stage)) && number < (STAGE_START(stage + 1)))
                        params[STATES + FEEDS + number] = gate(number, operand);
            }
            float next[STATES];
            cell_next(params, next);
            UNROLL
            for (int state = 0; state < STATES; state++)
                params[state] = next[state];
        }
        store_step(STEPS - 1);
    }
};

KERNEL(1) {
    const Args *args = &arguments;
    Worker worker = {args, shared_as<Shared>()};
    worker.set_up();
    for (idx row = block_index() / SLICES; row < ROWS; row += block_count() / SLICES)
        worker.run(row);
#if CLUSTER > 1
    sync_cluster(); /* A block must outlive what is sent to it. */
#endif
}
