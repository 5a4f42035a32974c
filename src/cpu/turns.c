#include "cpu/turns.h"

#include "cpu/schedule.h"
#include "cpu/threads.h"

typedef void KernelEntry(const uint64_t *args, const Team *team);

/* Of some steps, those that repeat, on one band; or else the others. */
typedef struct Call {
    const Step *steps;
    int count;
    char *const *buffers;
    bool repeats;
    int worker;
    int64_t start[BAND_LEVELS]; /* The band's first unit at each level. */
} Call;

static int useful_threads(const void *context, int number) {
    const Call *call = context;
    const Launch *launch = &call->steps[number].launch;
    return launch->turn.repeats == call->repeats ? (int)launch->geometry[GEOMETRY_THREADS] : 0;
}

static void enter_step(const void *context, int number, const Team *team) {
    const Call *call = context;
    const Launch *launch = &call->steps[number].launch;
    uint64_t args[launch_words(launch)];
    launch_arguments(launch, call->buffers, args);
    for (int i = 0; call->repeats && i < launch->operand_count; i++) {
        const Operand *operand = &launch->operands[i];
        args[i] += (uint64_t)(call->worker * operand->worker_stride);
        for (int depth = 0; depth < BAND_LEVELS; depth++)
            args[i] += (uint64_t)(call->start[depth] * operand->advance[depth]);
    }
    ((KernelEntry *)call->steps[number].function)(args, team);
}

static void run_call(const Call *call) {
    threads_run(&(Sequence){call, call->count, useful_threads, enter_step});
}

static const Bands *bands_of(const Call *call) {
    return &call->steps->launch.turn.bands;
}

/* A band that overlaps belongs to the task of the one before, so that no two threads race. */
static int64_t tasks_in(BandLevel level) {
    return level.units / level.units_each;
}

static void run_task(Call *call, int64_t task, int depth) {
    if (depth < 0) {
        run_call(call);
        return;
    }
    const BandLevel level = bands_of(call)->level[depth];
    const int64_t tasks = tasks_in(level);
    call->start[depth] = task % tasks * level.units_each;
    run_task(call, task / tasks, depth - 1);
    if (band_overlaps(level) && task % tasks == tasks - 1) {
        call->start[depth] = level.units - level.units_each;
        run_task(call, task / tasks, depth - 1);
    }
}

static int workers(const void *call, int number) {
    (void)number;
    return bands_of(call)->workers;
}

/* Where there are several workers, each step has use for one thread only: the worker itself. */
static void work_on_bands(const void *context, int number, const Team *team) {
    (void)number;
    Call call = *(const Call *)context;
    call.repeats = true;
    call.worker = team->rank;
    const BandLevel *levels = bands_of(&call)->level;
    const int64_t tasks = tasks_in(levels[0]) * tasks_in(levels[1]);
    for (int64_t task;
         (task = __atomic_fetch_add(&team->claimed->value, 1, __ATOMIC_RELAXED)) < tasks;)
        run_task(&call, task, BAND_LEVELS - 1);
}

void cpu_run_steps(const Step *steps, int count, char *const *buffers) {
    for (int first = 0, end = 0; first < count; first = end) {
        const int stretch = steps[first].launch.turn.stretch;
        while (end < count && steps[end].launch.turn.stretch == stretch)
            end++;
        const Call call = {&steps[first], end - first, buffers};
        run_call(&call);
        if (stretch)
            threads_run(&(Sequence){&call, 1, workers, work_on_bands});
    }
}
