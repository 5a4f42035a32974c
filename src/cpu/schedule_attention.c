#include "cpu/schedule.h"

#include "ir/attention.h"

enum {
    STRIP_ROWS = 6,
    FEW_QUERIES = 3,      /* So few that packing would cost more than it saves. */
    MOST_TASK_ROWS = 528, /* Whole strips, and whole vectors. */
    LEAST_TASK_ROWS = 48,
    MOST_BLOCK_KEYS = 256,
    LONG_ROWS = 600, /* Floats of a key and a value, which the processor then prefetches itself. */
    SOFTMAX_COST = 20,
};

static bool lies_along_features(const Scheduler *s, Node *operand) {
    return lane_fit(s->emitter, operand, AXES(2)).cost <=
           lane_fit(s->emitter, operand, AXES(1)).cost;
}

/* In the frame of kernels/pack.h. */
static void emit_operand(const Scheduler *s, const char *name, Node *operand, bool along_features) {
    const Frame frame = {{{"batch", AXES(0)},
                          {"group", AXES(along_features ? 1 : 2)},
                          {"tap"},
                          {"run"},
                          {"at", AXES(along_features ? 2 : 1)}},
                         4,
                         s->lanes};
    emit_load_hook(s->emitter, name, operand, &frame);
}

/* A task packs all its keys and values, so queries are cut no finer than the threads need. If lanes
 * run along the queries, each task starts where a vector does. */
static int64_t rows_per_task(const Scheduler *s, int64_t batch, int64_t queries,
                             bool along_features) {
    const int64_t vector = along_features ? 1 : s->lanes;
    const int64_t multiple = STRIP_ROWS * vector / greatest_common_divisor(STRIP_ROWS, vector);
    int64_t parts = ceil_div(queries, MOST_TASK_ROWS);
    while (batch * parts < tasks_wanted(s) && batch * parts % s->threads &&
           queries / (parts + 1) >= LEAST_TASK_ROWS / 2)
        parts++;
    return round_up(ceil_div(queries, parts), multiple);
}

void cpu_schedule_attention(Scheduler *s) {
    static const char *const hooks[] = {"load_query", "load_key", "load_value"};
    Node *const *args = s->kernel->root->args;
    const Shape scores = attention_scores_shape(args);
    const int64_t batch = scores.dim[0], queries = scores.dim[1], keys = scores.dim[2];
    const int64_t features = args[ATTENTION_KEY]->shape.dim[2];
    const int64_t width = args[ATTENTION_VALUE]->shape.dim[2];
    choose_threads(s, (double)batch * (double)(queries + FEW_QUERIES) *
                          (double)ceil_div(keys, s->lanes) *
                          ((double)(features + width) / 2 + SOFTMAX_COST));

    bool along_features[COUNT_OF(hooks)];
    for (int i = 0; i < COUNT_OF(hooks); i++) {
        along_features[i] = lies_along_features(s, args[i]);
        emit_operand(s, hooks[i], args[i], along_features[i]);
    }
    const bool in_place =
        queries <= FEW_QUERIES && along_features[ATTENTION_KEY] && along_features[ATTENTION_VALUE];
    const bool may_hide =
        s->kernel->root->arg_count > ATTENTION_FEEDS && attention_is_monotonic(s->kernel->root);
    emit_attention_hooks(s->emitter, s->lanes);

    /* Beside the sums, registers hold a row of the packed operand and one value of the other. */
    const int64_t tile_vectors = (s->target->isa->registers - 1) / (STRIP_ROWS + 1);
    const int64_t panel = tile_vectors * s->lanes;
    const int64_t mixed_panel = even_block(width, in_place ? 8LL * s->lanes : panel, s->lanes);
    const int64_t row_floats = features + 2LL * s->lanes + round_up(width, mixed_panel);
    const int64_t block_keys =
        min_of(MOST_BLOCK_KEYS, max_of(s->target->l2_bytes / 8 / row_floats / panel, 1) * panel);
    const int64_t task_rows =
        in_place ? queries : rows_per_task(s, batch, queries, along_features[ATTENTION_QUERY]);
    const int64_t most_rows = in_place ? FEW_QUERIES : MOST_TASK_ROWS;
    CONSTANTS(
        s, {"FEATURES", features}, {"WIDTH", width}, {"IN_PLACE", in_place},
        {"PAIRS", !in_place && s->target->isa->bf16_pairs && s->kernel->root->factors == BF16},
        {"PREFETCH", !in_place && row_floats <= LONG_ROWS}, {"STRIP", in_place ? 1 : STRIP_ROWS},
        {"KEY_PANEL", panel}, {"VALUE_PANEL", mixed_panel}, {"BLOCK_KEYS", block_keys},
        {"MOST_ROWS", most_rows},
        {"SKIPS", may_hide && !in_place && (keys > panel || s->graph->sizes_vary)},
        {"QUERY_ALONG_FEATURES", along_features[ATTENTION_QUERY]},
        {"KEY_ALONG_FEATURES", along_features[ATTENTION_KEY]},
        {"VALUE_ALONG_FEATURES", along_features[ATTENTION_VALUE]});
    SIZES(s, {"BATCH", batch}, {"QUERIES", queries}, {"KEYS", keys}, {"TASK_ROWS", task_rows},
          {"TASKS_PER_CLAIM", tasks_per_claim(s, batch * ceil_div(queries, task_rows))});
    add_scratch(s,
                4 * ((most_rows + block_keys + s->lanes) * (row_floats + 2LL * s->lanes) +
                     (STRIP_ROWS + 1) * (block_keys + s->lanes)),
                s->threads);
    add_launch(s, in_place ? "attention, few queries" : "attention, packed", "attention.c", width);
}
