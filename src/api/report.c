/* What a compilation did, as JSON. */
#include "api/handles.h"
#include "ir/inspect.h"

static void add_string(Text *json, const char *string) {
    text_add(json, "\"");
    for (const char *at = string ? string : ""; *at; at++) {
        if (*at == '\n')
            text_add_bytes(json, "\\n", 2);
        else if (*at == '"' || *at == '\\')
            text_add(json, "\\%c", *at);
        else if ((unsigned char)*at < ' ')
            text_add(json, "\\u%04x", (unsigned)*at);
        else
            text_add_bytes(json, at, 1);
    }
    text_add(json, "\"");
}

static void add_field(Text *json, const char *before, const char *key, const char *string) {
    text_add(json, "%s\"%s\": ", before, key);
    add_string(json, string);
}

static const char *truth(bool value) {
    return value ? "true" : "false";
}

static void add_kernel(Text *json, const Executable *compiled, int index, bool sources) {
    const KernelSummary *kernel = &compiled->kernels[index];
    add_field(json, index ? ", {" : "{", "family", kernel->family);
    add_field(json, ", ", "fused", kernel->fused);
    text_add(json, ", \"flops\": %lld, \"bytes\": %lld, \"tf32\": %s, \"conditional\": %s",
             (long long)kernel->flops, (long long)kernel->bytes, truth(kernel->tf32),
             truth(kernel->conditional));
    text_add(json, ", \"launches\": [");
    for (int i = 0; i < kernel->step_count; i++) {
        const Launch *launch = &compiled->steps[kernel->first_step + i].launch;
        add_field(json, i ? ", {" : "{", "variant", launch->variant);
        if (sources)
            add_field(json, ", ", "source", source_text(json->arena, launch->source));
        text_add(json, "}");
    }
    text_add(json, "]}");
}

const char *report_json(Arena *arena, const Program *program, const balun_options *options,
                        const Graph *graph, const Executable *compiled, double seconds) {
    static const char *const devices[] = {
        [BALUN_CPU] = "cpu", [BALUN_CUDA] = "cuda", [BALUN_REFERENCE] = "reference"};
    static const Executable nothing;
    compiled = compiled ? compiled : &nothing;

    Text json = {.arena = arena};
    add_field(&json, "{", "device", devices[options->device]);
    text_add(&json,
             ", \"workspace_bytes\": %lld, \"binaries_compiled\": %d, \"binaries_cached\": %d",
             (long long)compiled->workspace_bytes, compiled->binaries_compiled,
             compiled->binaries_cached);
    if (compiled->cache_problem)
        add_field(&json, ", ", "cache_problem", compiled->cache_problem);
    text_add(&json, ", \"compile_seconds\": ");
    real_print(seconds, &json);
    text_add(&json, ", \"notes\": [");
    for (int i = 0; i < graph->notes.count; i++) {
        text_add(&json, "%s", i ? ", " : "");
        add_string(&json, graph->notes.items[i]);
    }
    text_add(&json, "], \"kernels\": [");
    for (int i = 0; i < compiled->kernel_count; i++)
        add_kernel(&json, compiled, i, options->report_sources);
    text_add(&json, "]");
    if (options->report_sources) {
        Text listing = {.arena = arena}, ir = {.arena = arena};
        program_print(program, &listing);
        graph_print(graph, &ir);
        add_field(&json, ", ", "program", text_string(&listing));
        add_field(&json, ", ", "ir", text_string(&ir));
    }
    text_add(&json, "}");
    return json.chars;
}
