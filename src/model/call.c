/* balun_model_prepare and balun_model_run: check the caller's tensors, and run on them. */
#include "base/integers.h"
#include "lower/operator.h"
#include "model/model.h"
#include "model/signature.h"

#include <string.h>

typedef struct ModelCall {
    balun_model *model;
    const balun_tensor *inputs;
    int input_count;
    balun_tensor *outputs;
    int output_count;
    void *stream;
    /* What it holds, to be given back however it ends. */
    Arena arena;
    Variant *variant;
    Workspace *workspace;
    bool holds_state;
} ModelCall;

/* ---- Shapes ---- */

static _Noreturn void refuse_input(ModelCall *call, int index, const char *condition) {
    const balun_tensor *given = &call->inputs[index];
    const balun_port *port = &call->model->stored->signature.inputs[index];
    DEMAND(given->dtype && given->rank >= 0 && given->rank <= BALUN_MAX_RANK,
           "input %d (%s) has no dtype or a rank outside 0 to %d, but the model takes %s", index,
           port->name, BALUN_MAX_RANK, port->text);
    fail(BALUN_INVALID, "input %d (%s) is %s, but the model takes %s%s", index, port->name,
         type_text(&call->arena, given->dtype, given->rank, given->sizes, NULL), port->text,
         condition);
}

static void read_size(ModelCall *call, int input, int64_t value, const balun_range *range,
                      int64_t *size) {
    Arena *arena = &call->arena;
    const long long least = range->least, most = range->most;
    if (value < least || value > most)
        refuse_input(call, input,
                     most == INT64_MAX ? formatted(arena, " with %s from %lld", range->name, least)
                                       : formatted(arena, " with %s from %lld to %lld", range->name,
                                                   least, most));
    if (*size >= 0 && *size != value)
        refuse_input(call, input,
                     formatted(arena, " with %s = %lld as before", range->name, (long long)*size));
    *size = value;
}

static void read_sizes(ModelCall *call, int64_t *sizes) {
    const StoredModel *stored = call->model->stored;
    const balun_signature *signature = &stored->signature;
    for (int i = 0; i < MOST_SIZES; i++)
        sizes[i] = i < signature->size_count ? -1 : 0;
    for (int i = 0; i < call->input_count; i++) {
        const balun_tensor *given = &call->inputs[i];
        const balun_port *port = &signature->inputs[i];
        if (!given->dtype || strcmp(given->dtype, port->dtype) != 0 || given->rank != port->rank)
            refuse_input(call, i, "");
        for (int axis = 0; axis < port->rank; axis++) {
            const int size = stored->slots[stored->slot_of_input[i]].size_of_axis[axis];
            if (port->size_names[axis])
                read_size(call, i, given->sizes[axis], &signature->sizes[size], &sizes[size]);
            else if (given->sizes[axis] != port->sizes[axis])
                refuse_input(call, i, "");
        }
    }
}

static void check_counts(ModelCall *call) {
    const balun_signature *signature = &call->model->stored->signature;
    if (call->input_count != signature->input_count) {
        Text wanted = {.arena = &call->arena};
        for (int i = 0; i < signature->input_count; i++)
            text_add(&wanted, "%s%s: %s", i ? ", " : "", signature->inputs[i].name,
                     signature->inputs[i].text);
        fail(BALUN_INVALID, "the model takes %d input%s (%s), but is given %d",
             signature->input_count, signature->input_count == 1 ? "" : "s", text_string(&wanted),
             call->input_count);
    }
    DEMAND(call->output_count == signature->output_count,
           "the model has %d output%s, but is given room for %d", signature->output_count,
           signature->output_count == 1 ? "" : "s", call->output_count);
    DEMAND((call->inputs || !call->input_count) && (call->outputs || !call->output_count),
           "the array of inputs or of outputs is null");
}

static const balun_description *settle_shapes(ModelCall *call) {
    DEMAND(call->model, "the model is null");
    check_counts(call);
    int64_t sizes[MOST_SIZES];
    read_sizes(call, sizes);
    call->variant = variant_acquire(call->model, sizes);
    const balun_description *description = &call->variant->executable->description;
    for (int i = 0; i < call->output_count; i++) {
        const balun_type *type = &description->outputs[i];
        call->outputs[i].dtype = type->dtype;
        call->outputs[i].rank = type->rank;
        memcpy(call->outputs[i].sizes, type->sizes, sizeof type->sizes);
    }
    return description;
}

static void prepare(void *context) {
    ModelCall *call = context;
    const balun_description *description = settle_shapes(call);
    for (int i = 0; i < call->output_count; i++)
        call->outputs[i].bytes = (size_t)description->outputs[i].bytes;
}

/* ---- Memory ---- */

/* One of the caller's tensors. They are numbered as the inputs, then the outputs. */
typedef struct Given {
    const balun_tensor *tensor;
    size_t bytes; /* That the run touches. */
    int place;    /* Among the executable's arguments. */
    bool read, written;
} Given;

static Given given_at(const ModelCall *call, int index) {
    const StoredModel *stored = call->model->stored;
    const balun_description *description = &call->variant->executable->description;
    const int output = index - call->input_count;
    if (output >= 0)
        return (Given){&call->outputs[output], (size_t)description->outputs[output].bytes,
                       stored->slot_count + output, false, true};
    const int slot = stored->slot_of_input[index];
    return (Given){&call->inputs[index], (size_t)description->inputs[slot].bytes, slot, true,
                   stored->slots[slot].updated};
}

static const char *name_at(ModelCall *call, int index) {
    const balun_signature *signature = &call->model->stored->signature;
    const int output = index - call->input_count;
    return formatted(&call->arena, "%s %d (%s)", output < 0 ? "input" : "output",
                     output < 0 ? index : output,
                     (output < 0 ? signature->inputs[index] : signature->outputs[output]).name);
}

static bool is_aligned(const ModelCall *call, Given given) {
    const int alignment = call->variant->executable->arguments[given.place].alignment;
    return !((uintptr_t)given.tensor->data & (uintptr_t)(alignment - 1));
}

static void check_memory(ModelCall *call, int index) {
    const Given given = given_at(call, index);
    const uintptr_t start = (uintptr_t)given.tensor->data;
    if (!given.bytes)
        return;
    DEMAND(start, "%s is null", name_at(call, index));
    DEMAND(given.tensor->bytes >= given.bytes, "%s has room for %zu bytes, but needs %zu",
           name_at(call, index), given.tensor->bytes, given.bytes);
    if (call->model->options.device == BALUN_CPU) {
        DEMAND(!given.tensor->on_device, "%s is on a GPU, but the model was loaded for the CPU",
               name_at(call, index));
        DEMAND(is_aligned(call, given), "%s is not aligned to its elements", name_at(call, index));
    }
    for (int i = 0; i < index; i++) {
        const Given other = given_at(call, i);
        const uintptr_t other_start = (uintptr_t)other.tensor->data;
        DEMAND(!other.bytes || !(given.written || other.written) ||
                   start >= other_start + other.bytes || other_start >= start + given.bytes,
               "%s overlaps %s: give each its own memory", name_at(call, index), name_at(call, i));
    }
}

/* Whether CUDA works on a copy of it, in the workspace. */
static bool is_staged(const ModelCall *call, Given given) {
    return call->model->options.device == BALUN_CUDA && given.bytes &&
           (!given.tensor->on_device || !is_aligned(call, given));
}

static size_t padded(size_t bytes) {
    return (size_t)round_up((int64_t)bytes, TEMPORARY_ALIGNMENT);
}

static void run(void *context) {
    ModelCall *call = context;
    settle_shapes(call);
    balun_model *model = call->model;
    Backend *backend = model->backend;
    const Executable *compiled = call->variant->executable->compiled;
    const int count = call->input_count + call->output_count;
    const size_t temporaries = padded((size_t)compiled->workspace_bytes);
    size_t bytes = temporaries;
    for (int i = 0; i < count; i++) {
        check_memory(call, i);
        const Given given = given_at(call, i);
        bytes += is_staged(call, given) ? padded(given.bytes) : 0;
    }
    Workspace *workspace = call->workspace = workspace_acquire(model, call->stream);
    workspace_reserve(model, workspace, bytes);

    void **pointers = workspace->pointers;
    bytes = temporaries;
    for (int i = 0; i < count; i++) {
        const Given given = given_at(call, i);
        pointers[given.place] = given.tensor->data;
        if (!is_staged(call, given))
            continue;
        pointers[given.place] = workspace->memory + bytes;
        bytes += padded(given.bytes);
        if (given.read)
            backend->copy(backend, pointers[given.place], given.tensor->data, given.bytes,
                          call->stream);
    }
    if ((call->holds_state = model->has_state))
        lock_take(&model->state_lock);
    executable_run(&call->arena, compiled, 0, compiled->step_count, pointers,
                   pointers + compiled->input_count, workspace->memory, call->stream);
    for (int i = 0; bytes > temporaries && i < count; i++) {
        const Given given = given_at(call, i);
        if (given.written && is_staged(call, given))
            backend->copy(backend, given.tensor->data, pointers[given.place], given.bytes,
                          call->stream);
    }
}

static balun_status called(void (*body)(void *), ModelCall call) {
    const balun_status status = attempt(body, &call);
    if (call.holds_state)
        lock_give(&call.model->state_lock);
    if (call.workspace)
        workspace_release(call.model, call.workspace);
    if (call.variant)
        variant_release(call.model, call.variant);
    arena_release(&call.arena);
    return status;
}

balun_status balun_model_prepare(balun_model *model, const balun_tensor *inputs, int input_count,
                                 balun_tensor *outputs, int output_count) {
    return called(prepare, (ModelCall){model, inputs, input_count, outputs, output_count});
}

balun_status balun_model_run(balun_model *model, const balun_tensor *inputs, int input_count,
                             balun_tensor *outputs, int output_count, void *stream) {
    return called(run, (ModelCall){model, inputs, input_count, outputs, output_count, stream});
}
