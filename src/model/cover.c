/* A kernel takes as arguments whichever of its numbers differ between plans, so what has to be
 * found is each choice that a scheduler can make. Those turn on small sizes, on remainders and on
 * thresholds. If there are few combinations of sizes, all are planned. Otherwise the small ones
 * are, then a ladder along each axis, and then random draws until many in a row need nothing new.
 * Half of the draws change one size of a plan that did, since choices come in clusters. */
#include "model/cover.h"

#include "api/handles.h"
#include "base/integers.h"

#include <math.h>
#include <string.h>

enum {
    FEW_COMBINATIONS = 256,
    SMALL_SIZES = 17, /* Each is tried. */
    /* For each size. A short program is quick to plan, and gets more. */
    FEWEST_QUIET_DRAWS = 128,
    MOST_QUIET_DRAWS = 1024,
    QUIET_TERMS = 1 << 18,
    MOST_DRAWS = 1 << 14,
    REMEMBERED_PLANS = 256,
    MOST_KERNELS = 1000, /* More would take too long to compile. */
};

/* Sizes with no limit are drawn until the caller's tensors would have this many elements. */
#define VAST_ELEMENTS 0x1p32

typedef struct Search {
    const StoredModel *model;
    const balun_range *ranges;
    int count;
    balun_options options;
    bool bounded;
    uint64_t random;
    int64_t fruitful[REMEMBERED_PLANS][MOST_SIZES]; /* The latest that needed a new kernel. */
    int fruitful_count;
} Search;

/* Whether it needed a kernel that the session lacked. */
static bool plan(Search *search, const int64_t *sizes) {
    balun_binding bindings[MOST_SIZES];
    balun_options options = search->options;
    bind_sizes(&options, &search->model->signature, sizes, bindings);
    const int64_t before = options.session->routines_added;
    const balun_status status = balun_expect(search->model->program, &options);
    /* Eager fails too where the shapes do not fit, and some limit is met where there is no end. */
    const bool excused =
        options.session->compiles &&
        (status == BALUN_INVALID || (status == BALUN_UNSUPPORTED && !search->bounded));
    if (status && !excused) {
        char where[MESSAGE_CAPACITY] = "";
        for (int i = 0, at = 0; i < search->count; i++)
            at += snprintf(where + at, sizeof where - (size_t)at, "with %s = %lld, ",
                           search->ranges[i].name, (long long)sizes[i]);
        fail(status, "%s%s", where, balun_error_message());
    }
    if (options.session->routines_added == before)
        return false;
    memcpy(search->fruitful[search->fruitful_count++ % REMEMBERED_PLANS], sizes,
           (size_t)search->count * sizeof *sizes);
    if (search->count && shared_count(options.session->routines) > MOST_KERNELS)
        fail(BALUN_UNSUPPORTED,
             "its sizes need more than %d kernels. Narrow their ranges, or name fewer threads",
             MOST_KERNELS);
    return true;
}

static void set_to_least(const Search *search, int64_t *sizes) {
    for (int i = 0; i < search->count; i++)
        sizes[i] = search->ranges[i].least;
}

/* Counts like an odometer through the first `most` values of each size. */
static void plan_grid(Search *search, int64_t most) {
    int64_t sizes[MOST_SIZES] = {0};
    set_to_least(search, sizes);
    for (int turning;;) {
        plan(search, sizes);
        for (turning = 0; turning < search->count; turning++) {
            const balun_range *range = &search->ranges[turning];
            if (sizes[turning] < range->most && ++sizes[turning] - range->least < most)
                break;
            sizes[turning] = range->least;
        }
        if (turning == search->count)
            return;
    }
}

static double uniform(Search *search) {
    search->random = search->random * UINT64_C(6364136223846793005) + 1;
    return (double)(search->random >> 11) * 0x1p-53;
}

static int64_t draw_size(Search *search, const balun_range *range, double largest) {
    const double low = log2((double)range->least + 1);
    const double high = log2(fmax(fmin((double)range->most, largest), (double)range->least) + 2);
    int64_t size = (int64_t)exp2(low + (high - low) * uniform(search)) - 1;
    const double kind = uniform(search);
    if (kind < 0.08)
        return kind < 0.05 ? range->least : range->most == INT64_MAX ? size : range->most;
    if (kind < 0.5) {
        const int64_t step = power_of_two_at_least((int64_t)pow((double)size, uniform(search)));
        size = round_up(size, step) + (kind < 0.18) - (kind > 0.45);
    }
    return min_of(max_of(size, range->least), range->most);
}

/* Of the largest input that the caller gives. */
static double elements_for(const StoredModel *model, const int64_t *sizes) {
    double most = 1;
    for (int i = 0; i < model->signature.input_count; i++) {
        const balun_port *port = &model->signature.inputs[i];
        const Slot *slot = &model->slots[model->slot_of_input[i]];
        double elements = 1;
        for (int axis = 0; axis < port->rank; axis++)
            elements *= (double)max_of(
                port->size_names[axis] ? sizes[slot->size_of_axis[axis]] : port->sizes[axis], 1);
        most = fmax(most, elements);
    }
    return most;
}

/* The most that is tried for one size, beside the others. */
static double largest_for(const Search *search, const int64_t *sizes, int which) {
    const balun_range *range = &search->ranges[which];
    if (range->most < INT64_MAX)
        return fmin((double)range->most, VAST_ELEMENTS);
    return VAST_ELEMENTS / elements_for(search->model, sizes) * (double)max_of(sizes[which], 1);
}

/* Powers of two, odd and even sizes between them, and the last few. */
static void plan_ladder(Search *search, int64_t *sizes, int which) {
    const balun_range *range = &search->ranges[which];
    const int64_t largest = (int64_t)largest_for(search, sizes, which);
    for (int64_t power = 16; power < 2 * largest; power *= 2) {
        const int64_t rungs[] = {power, power + 1, power + power / 2, 2 * power - 1};
        for (int i = 0; i < COUNT_OF(rungs); i++) {
            sizes[which] = power <= largest ? rungs[i] : largest - i;
            if (range->least <= sizes[which] && sizes[which] <= largest)
                plan(search, sizes);
        }
    }
}

/* Half of the draws stay where most calls will be. */
static void redraw(Search *search, int64_t *sizes, int which) {
    const double reach = uniform(search) < 0.5 ? 1024 : VAST_ELEMENTS;
    sizes[which] =
        draw_size(search, &search->ranges[which], fmin(reach, largest_for(search, sizes, which)));
}

static void draw_sizes(Search *search, int64_t *sizes) {
    const int first = (int)(uniform(search) * search->count);
    if (search->fruitful_count && uniform(search) < 0.5) {
        const int remembered = (int)min_of(search->fruitful_count, REMEMBERED_PLANS);
        memcpy(sizes, search->fruitful[(int)(uniform(search) * remembered)],
               sizeof *search->fruitful);
        redraw(search, sizes, first);
        return;
    }
    set_to_least(search, sizes);
    for (int turn = 0; turn < search->count; turn++)
        redraw(search, sizes, (first + turn) % search->count);
}

void cover_sizes(const StoredModel *model, const balun_options *options) {
    const balun_signature *signature = &model->signature;
    Search search = {model, signature->sizes, signature->size_count, *options, true, HASH_SEED};
    double combinations = 1;
    for (int i = 0; i < search.count; i++) {
        combinations *= (double)(search.ranges[i].most - search.ranges[i].least) + 1;
        search.bounded &= search.ranges[i].most < INT64_MAX;
    }
    if (combinations <= FEW_COMBINATIONS) {
        plan_grid(&search, FEW_COMBINATIONS);
        return;
    }
    plan_grid(&search, search.count == 1 ? SMALL_SIZES : search.count == 2 ? 5 : 2);
    int64_t sizes[MOST_SIZES];
    for (int which = 0; which < search.count; which++) {
        set_to_least(&search, sizes);
        plan_ladder(&search, sizes, which);
    }
    const int64_t patience =
        search.count *
        min_of(max_of(QUIET_TERMS / program_of(model->program)->terms.count, FEWEST_QUIET_DRAWS),
               MOST_QUIET_DRAWS);
    for (int draws = 0, quiet = 0; draws < MOST_DRAWS && quiet < patience; draws++) {
        draw_sizes(&search, sizes);
        quiet = plan(&search, sizes) ? 0 : quiet + 1;
    }
}
