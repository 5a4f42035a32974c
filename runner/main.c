/* balun-run: runs or times a saved model on .npy files. */
#include "npy.h"

#include "base/text.h"

#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

static const char usage[] =
    "usage: balun-run MODEL [INPUT.npy...] [-o DIR] [--bench] [OPTION...]\n"
    "\n"
    "Runs a model that `balun export` wrote. With MODEL alone, lists its inputs and outputs.\n"
    "\n"
    "  -o, --output DIR   write output0.npy, output1.npy and so on there\n"
    "  --bench            time loading, the first run and later runs\n"
    "  --device DEVICE    cpu (the default), cuda or cuda:N\n"
    "  --threads N        on the CPU; by default OMP_NUM_THREADS, or all processors\n"
    "  --recompile        load no native code from the model's folder\n"
    "  --version\n";

enum { FAILED = 1, MISUSED = 2 };

typedef struct Request {
    const char *model, *folder;
    char **inputs;
    int input_count, threads;
    bool bench;
    balun_load_options options;
    Arena arena;
} Request;

static _Noreturn void misused(const char *problem, const char *word) {
    fprintf(stderr, "balun-run: %s%s (see balun-run --help)\n", problem, word);
    exit(MISUSED);
}

static int number_in(const char *text, int least) {
    char *end;
    const long value = strtol(text, &end, 10);
    if (end == text || *end || value < least || value > 1 << 20)
        misused(least ? "expected a positive number, not " : "expected a number, not ", text);
    return (int)value;
}

static void choose_device(balun_load_options *options, const char *name) {
    const bool numbered = !strncmp(name, "cuda:", strlen("cuda:"));
    if (!numbered && strcmp(name, "cuda") != 0 && strcmp(name, "cpu") != 0)
        misused("the device must be cpu, cuda or cuda:N, not ", name);
    options->device = strcmp(name, "cpu") ? BALUN_CUDA : BALUN_CPU;
    options->device_index = numbered ? number_in(name + strlen("cuda:"), 0) : 0;
}

static Request parse_arguments(int argc, char **argv) {
    static const struct option options[] = {
        {"output", required_argument, NULL, 'o'},  {"bench", no_argument, NULL, 'b'},
        {"device", required_argument, NULL, 'd'},  {"recompile", no_argument, NULL, 'r'},
        {"threads", required_argument, NULL, 't'}, {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},       {0},
    };
    Request request = {0};
    for (int option; (option = getopt_long(argc, argv, ":o:h", options, NULL)) >= 0;) {
        switch (option) {
        case 'o': request.folder = optarg; break;
        case 'b': request.bench = true; break;
        case 'd': choose_device(&request.options, optarg); break;
        case 'r': request.options.recompile = true; break;
        case 't': request.threads = number_in(optarg, 1); break;
        case 'h': fputs(usage, stdout); exit(EXIT_SUCCESS);
        case 'v': puts("balun-run " BALUN_VERSION); exit(EXIT_SUCCESS);
        case ':': misused("a value must follow ", argv[optind - 1]);
        default: misused("unknown option ", argv[optind - 1]);
        }
    }
    if (optind == argc)
        misused("name a model's folder", "");
    request.model = argv[optind];
    request.inputs = argv + optind + 1;
    request.input_count = argc - optind - 1;
    if (request.input_count && !request.folder && !request.bench)
        misused("say where the outputs go with -o DIR, or ask for --bench", "");
    return request;
}

static void describe(const balun_signature *signature) {
    for (const balun_range *size = signature->sizes;
         size < signature->sizes + signature->size_count; size++) {
        printf("size %s: from %lld", size->name, (long long)size->least);
        if (size->most < INT64_MAX)
            printf(" to %lld", (long long)size->most);
        printf("\n");
    }
    for (int i = 0; i < signature->input_count; i++)
        printf("input %s: %s%s\n", signature->inputs[i].name, signature->inputs[i].text,
               signature->inputs[i].updated ? ", which a run updates" : "");
    for (int i = 0; i < signature->output_count; i++)
        printf("output %s: %s\n", signature->outputs[i].name, signature->outputs[i].text);
    printf("kernels: %s\n", signature->kernels);
}

typedef struct Call {
    balun_model *model;
    balun_tensor *inputs, *outputs;
    int input_count, output_count;
} Call;

static void run(const Call *call) {
    pass_on(balun_model_run(call->model, call->inputs, call->input_count, call->outputs,
                            call->output_count, NULL));
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void print_time(const char *label, double seconds, const char *after) {
    const int unit = seconds < 1e-3 ? 0 : seconds < 1 ? 1 : 2;
    printf("%-10s %8.3f %s%s\n", label, seconds * (double[]){1e6, 1e3, 1}[unit],
           (const char *[]){"us", "ms", "s"}[unit], after);
}

static double seconds_for(const Call *call, int runs) {
    const double start = now();
    for (int i = 0; i < runs; i++)
        run(call);
    return now() - start;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* For about a second. A sample is of several runs if one is too short for the clock. */
static void bench(Arena *arena, const Call *call) {
    enum { FEWEST_SAMPLES = 5 };
    int runs = 1;
    while (seconds_for(call, runs) < 1e-4)
        runs *= 2;
    LIST(double) samples = {0};
    for (const double start = now(); samples.count < FEWEST_SAMPLES || now() - start < 1;)
        PUSH(arena, samples, seconds_for(call, runs) / runs);
    qsort(samples.items, (size_t)samples.count, sizeof(double), ascending);
    print_time("median", samples.items[samples.count / 2],
               formatted(arena, " of %lld runs", (long long)samples.count * runs));
    print_time("fastest", samples.items[0], "");
}

static void make_folder(Arena *arena, const char *folder) {
    char *path = (char *)formatted(arena, "%s/", folder);
    if (!*folder)
        fail(BALUN_INVALID, "the name of the outputs' folder is empty");
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0777) && errno != EEXIST)
            fail(BALUN_INVALID, "cannot create %s: %s", path, strerror(errno));
        *slash = '/';
    }
}

static void free_model(void *model) {
    balun_model_free(model);
}

static void serve(void *context) {
    Request *request = context;
    Arena *arena = &request->arena;
    Call call = {.inputs = NEW_ARRAY(arena, balun_tensor, request->input_count),
                 .input_count = request->input_count};
    for (int i = 0; i < call.input_count; i++)
        call.inputs[i] = npy_read(arena, request->inputs[i]);

    const double start = now();
    pass_on(balun_set_threads(request->threads));
    pass_on(balun_model_load(request->model, &request->options, &call.model));
    arena_defer(arena, free_model, call.model);
    const balun_signature *signature = balun_model_signature(call.model);
    if (!request->folder && !request->bench) {
        describe(signature);
        return;
    }
    call.output_count = signature->output_count;
    call.outputs = NEW_ARRAY(arena, balun_tensor, call.output_count);
    pass_on(balun_model_prepare(call.model, call.inputs, call.input_count, call.outputs,
                                call.output_count));
    for (int i = 0; i < call.output_count; i++)
        call.outputs[i].data = tensor_memory(arena, call.outputs[i].bytes);
    const double loaded = now();
    const double first_run = seconds_for(&call, 1);

    if (request->folder) {
        make_folder(arena, request->folder);
        for (int i = 0; i < call.output_count; i++)
            npy_write(arena, formatted(arena, "%s/output%d.npy", request->folder, i),
                      &call.outputs[i]);
    }
    if (request->bench) {
        printf("%-10s %s\n", "kernels", signature->kernels);
        print_time("load", loaded - start, "");
        print_time("first run", first_run, "");
        bench(arena, &call);
    }
}

int main(int argc, char **argv) {
    Request request = parse_arguments(argc, argv);
    const balun_status status = attempt(serve, &request);
    if (status)
        fprintf(stderr, "balun-run: %s\n", balun_error_message());
    arena_release(&request.arena);
    return status ? FAILED : EXIT_SUCCESS;
}
