/* The hooks that attention kernels share. */
#include "ir/attention.h"

#include "emit/hook.h"

static void emit_score_hook(Emitter *emitter, int lanes) {
    const Plan *plan = emitter->schedule->plan;
    const Node *attention = emitter->kernel->root;
    const Node dots = {
        .kind = NODE_PARAM, .dtype = F32, .shape = attention_scores_shape(attention->args)};
    const Frame frame = {
        {{"batch", AXES(0)}, {"query", AXES(1)}, {"key", AXES(2)}}, .along = 2, .lanes = lanes};
    const Node *scores = attention_scores(plan->graph, attention, ir_intern(plan->graph, &dots));
    Trace *trace = trace_load(arena_scratch(plan->arena), plan, scores, &frame);
    for (int i = 0; i < trace->values.count; i++) {
        Value *value = trace->values.items[i];
        if (value->kind == VALUE_PARAM) {
            value->kind = VALUE_IN_ARRAY;
            value->array = "dots";
        }
    }
    print_hook(emitter, "score", &frame, ", const float *dots, float *result", trace);
}

void emit_attention_hooks(Emitter *emitter, int lanes) {
    const Node *attention = emitter->kernel->root;
    const Plan *plan = emitter->schedule->plan;
    emit_constant(emitter, "SOFTMAX", node_is_tuple(attention));
    emit_score_hook(emitter, lanes);
    const Frame frame = {
        {{"batch", AXES(0)}, {"query", AXES(1)}, {"feature", AXES(2)}}, .along = 2, .lanes = lanes};
    print_hook(emitter, "store", &frame, ", const float *value0, const float *value1",
               trace_store(arena_scratch(plan->arena), plan, emitter->kernel, &frame));
}
