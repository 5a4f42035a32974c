/* Fusion through the cache. A convolution and its pool, say, take turns on one image or one strip
 * of rows, and the temporary between them is only that large. The kernels are ordinary ones of a
 * smaller size, so every template takes part.
 *
 * Legal where each band of what a stretch of kernels makes is the same function of a band of what
 * it reads (cut.h). Other kernels in between run first, provided that they need nothing of it. */
#include "plan/bands.h"

#include "base/failure.h"
#include "base/integers.h"
#include "base/text.h"
#include "plan/fusion.h"
#include "plan/stretch.h"

#include <math.h>

enum {
    /* Kernels that may go by without making another temporary private. Keeps the search linear. */
    LOOKAHEAD = 32,
    LONGEST_STRETCH = 96,
    /* Each band may pack the weights again, at this many times the cost of a temporary's byte. */
    REREAD_COST = 8,
    HALO_SHARE = 32,
    STRIP_MULTIPLE = 4, /* Templates take rows in tiles. */
    LEAST_UNCACHED_BANDS = 4,
    MOST_SIZES_TRIED = 4096,
};

static const double LEAST_EFFICIENCY = 0.94;

/* How to cut the kernels from `first` to `last`. */
typedef struct Choice {
    Cut cut;
    int first, last;
    StretchFacts facts;
    double gain; /* Roughly, bytes that need not go to memory. */
} Choice;

typedef struct Bander {
    Plan *plan;
    const Caches *caches;
    Stretch *stretch;
} Bander;

/* Units that make up for the weights and the halo. */
static int64_t least_units(const StretchFacts *facts) {
    const double share = REREAD_COST * (double)facts->reread_bytes / (double)facts->private_bytes;
    const double units = fmax(share * (double)facts->units, HALO_SHARE * facts->halo);
    return (int64_t)ceil(fmax(fmin(units, (double)facts->units), 1));
}

static int64_t footprint(const StretchFacts *facts, int64_t units) {
    return facts->largest_private / max_of(facts->units, 1) * units;
}

/* One unit that is too large may be cut again. Several that fit no cache only spare the workspace.
 */
static double gain_of(const Caches *caches, const StretchFacts *facts) {
    if (facts->units < 2 || facts->largest_private < caches->shared_bytes / 2)
        return 0;
    const int64_t units = least_units(facts);
    if (units == 1 ||
        (footprint(facts, units) <= caches->shared_bytes / 2 && 2 * units <= facts->units))
        return (double)facts->private_bytes;
    return LEAST_UNCACHED_BANDS * units <= facts->units ? (double)facts->private_bytes / 8 : 0;
}

/* Adds kernels up to `last`, and keeps the best place to stop. */
static void grow(const Bander *bander, Cut cut, int first, int last, Choice *best) {
    stretch_restart(bander->stretch, cut);
    int64_t private_bytes = 0;
    for (int next = first, progress = first; next <= last && next - progress <= LOOKAHEAD; next++) {
        const Verdict verdict = stretch_add(bander->stretch, bander->plan->kernels.items[next]);
        if (verdict == VERDICT_REFUSED)
            return;
        if (verdict != VERDICT_JOINED)
            continue;
        const StretchFacts facts = stretch_facts(bander->stretch);
        const double gain = gain_of(bander->caches, &facts);
        if (facts.private_bytes > private_bytes)
            progress = next, private_bytes = facts.private_bytes;
        /* Small temporaries are no reason to go on, or to prefer an inner axis. */
        if (gain > 1.02 * best->gain)
            *best = (Choice){cut, first, next, facts, gain};
    }
}

/* Tries each axis but the last, whose runs the lanes need, with the least units that will do. */
static Choice choose_cut(const Bander *bander, int first, int last) {
    const Shape *shape = &bander->plan->kernels.items[first]->root->shape;
    Choice best = {0};
    for (Cut cut = {0}; cut.axis < shape->rank - 1; cut.axis++) {
        for (cut.step = 1; 2 * cut.step <= shape->dim[cut.axis];) {
            grow(bander, cut, first, last, &best);
            if (stretch_shortfall(bander->stretch) <= UNCUTTABLE)
                break;
            cut.step *= stretch_shortfall(bander->stretch);
        }
    }
    return best;
}

/* The share of the workers' time that goes into units not done before. */
static double efficiency(BandLevel level, int64_t repeats, int workers) {
    const int64_t bands = repeats * band_count(level);
    const int64_t rounds = ceil_div(bands, workers) + (workers > 1 && band_overlaps(level));
    return (double)(repeats * level.units) / (double)(rounds * workers * level.units_each);
}

/* The smallest bands of at least `bytes` that keep the workers busy; none if there are none. */
static BandLevel level_for(const Choice *choice, int64_t bytes, int64_t repeats, int workers) {
    const StretchFacts *facts = &choice->facts;
    const int64_t least = least_units(facts), fitting = bytes / max_of(footprint(facts, 1), 1);
    const int64_t multiple =
        STRIP_MULTIPLE / greatest_common_divisor(STRIP_MULTIPLE, choice->cut.step);
    const int64_t step = choice->cut.axis ? multiple : 1;
    BandLevel best = {0};
    double most = LEAST_EFFICIENCY;
    const int64_t start = round_up(max_of(least, fitting / 2), step);
    for (BandLevel level = {facts->units, start};
         level.units_each <= 2 * start + step && level.units_each < level.units;
         level.units_each += step * ceil_div(start, MOST_SIZES_TRIED * step)) {
        const double value = efficiency(level, repeats, workers);
        if (value > most)
            best = level, most = value + 0.01;
    }
    return best;
}

/* Each core takes bands of its own where there are enough, which needs no barriers. */
static bool share_out(const Caches *caches, const Choice *choice, Bands *bands, int depth) {
    const int64_t repeats = depth ? bands->level[0].units : 1;
    BandLevel level = level_for(choice, caches->core_bytes, repeats, caches->cores);
    bands->workers = caches->cores;
    /* Few bands even out badly, which only the cache makes up for. */
    if (!level.units ||
        (footprint(&choice->facts, level.units_each) > caches->shared_bytes &&
         repeats * band_count(level) < (int64_t)LEAST_UNCACHED_BANDS * caches->cores)) {
        level = level_for(choice, caches->shared_bytes / 2, repeats, 1);
        bands->workers = 1;
    }
    if (level.units)
        bands->level[depth] = level;
    return level.units;
}

/* Makes the stretch that of the choice. Returns whether all its kernels have joined. */
static bool adopt(const Bander *bander, const Choice *choice) {
    bool all = true;
    stretch_restart(bander->stretch, choice->cut);
    for (int i = choice->first; i <= choice->last; i++) {
        const Verdict verdict = stretch_add(bander->stretch, bander->plan->kernels.items[i]);
        REQUIRE(verdict != VERDICT_REFUSED);
        all &= verdict == VERDICT_JOINED;
    }
    return all;
}

/* Moves the kernels that stay whole ahead of the others. Returns where those start. */
static int gather_kernels(Plan *plan, const Choice *choice) {
    Kernel **kernels = plan->kernels.items;
    int start = choice->first;
    for (int i = start; i <= choice->last; i++) {
        Kernel *kernel = kernels[i];
        for (int at = i; !kernel->bands && at > start; at--)
            kernels[at] = kernels[at - 1];
        if (!kernel->bands)
            kernels[start++] = kernel;
    }
    return start;
}

/* Cuts one unit, such as an image, into strips, if that goes through all the kernels. */
static void cut_again(const Bander *bander, Bands *bands, int first, int last) {
    const Choice choice = choose_cut(bander, first, last);
    Bands finer = *bands;
    if (choice.gain && choice.last == last && adopt(bander, &choice) &&
        share_out(bander->caches, &choice, &finer, 1)) {
        *bands = finer;
        stretch_cut(bander->stretch, bands, 1);
    }
}

/* Returns the position of the last kernel that it has dealt with. */
static int band_from(const Bander *bander, int first) {
    Plan *plan = bander->plan;
    const int last = (int)min_of(first + LONGEST_STRETCH, plan->kernels.count) - 1;
    const Choice choice = choose_cut(bander, first, last);
    Bands *bands = NEW(plan->arena, Bands);
    *bands = (Bands){.level = {{1, 1}, {1, 1}}};
    if (!choice.gain || !share_out(bander->caches, &choice, bands, 0))
        return first;
    const char *name = describe_root(plan->arena, plan->kernels.items[first]->root);
    adopt(bander, &choice);
    stretch_cut(bander->stretch, bands, 0);
    const int start = gather_kernels(plan, &choice);
    if (bands->level[0].units_each == 1)
        cut_again(bander, bands, start, choice.last);
    graph_note(plan->graph,
               formatted(plan->arena,
                         "fused: %s and what follows it run in %lld bands, %s, so that their "
                         "temporaries of %lld kB are never whole",
                         name, (long long)bands_total(bands),
                         bands->workers > 1 ? "each on one core" : "each on all cores",
                         (long long)(choice.facts.private_bytes / 1000)));
    return choice.last;
}

static bool stores_large_temporary(const Plan *plan, const Kernel *kernel, int64_t bytes) {
    for (int i = 0; !kernel->condition && i < kernel->stores.count; i++) {
        const int buffer = kernel->stores.items[i].place.buffer;
        if (buffer >= plan_first_temporary(plan) && plan->buffers.items[buffer].bytes >= bytes)
            return true;
    }
    return false;
}

void run_in_bands(Plan *plan, const Caches *caches) {
    const char *objection = caches->cores && plan->graph->sizes_vary
                                ? "sizes vary, and each size of band would need its own binaries"
                                : caches->objection;
    Bander bander = {plan, caches};
    for (int first = 0; first < plan->kernels.count; first++) {
        if (!stores_large_temporary(plan, plan->kernels.items[first], caches->shared_bytes / 2))
            continue;
        if (objection)
            graph_note(plan->graph, formatted(plan->arena, "declined: no bands: %s", objection));
        if (objection || !caches->cores)
            return;
        bander.stretch = bander.stretch ? bander.stretch : stretch_create(plan);
        first = band_from(&bander, first);
    }
}
