/* A cut spreads forwards from what the stretch stores to the root of the next kernel. That is only
 * a guess, which is then followed backwards through all that the kernel needs. */
#include "plan/stretch.h"

#include "base/integers.h"

#include <string.h>

/* A node under one cut. The same tensor from outside may have several. */
typedef struct Piece {
    Node *node;
    Cut cut;
    struct Piece **args; /* Null for a node that is loaded; and each, for one that stays whole. */
    struct Piece *alternative;
    Node *band;
} Piece;

typedef struct NodeMark {
    int trial, walk;
    Piece *pieces; /* In this trial. */
    Cut implied;   /* In this walk: by what the stretch has stored. */
} NodeMark;

typedef struct BufferMark {
    int all_uses; /* By the kernels of the plan. The rest belongs to one trial. */
    int trial, uses;
    bool is_cut, is_busy; /* Busy unless it is touched only when a guard trips. */
    bool has_gaps;        /* Whether its layout keeps it from shrinking. */
    /* If it is written, the axis that is cut in all its nodes: elements apart, and Cut.step. */
    int64_t stride, extent, step;
    int copy; /* Of a private temporary: the small one that takes its place. */
} BufferMark;

typedef struct Member {
    Kernel *kernel;
    Piece *work, **epilogue;
} Member;

struct Stretch {
    Plan *plan;
    Reads reads;
    LIST(NodeMark) nodes;
    LIST(BufferMark) buffers;
    LIST(const Place *) places; /* The plan's, once they have had to grow. */
    int trial, walk;
    Cut first_cut;
    int64_t shortfall;
    LIST(Member) members;
    LIST(Piece *) pieces; /* Each after its arguments. */
    LIST(int) touched;    /* Buffers. */
};

/* Lists what the kernel reads, then what it writes. */
static void find_uses(Stretch *stretch, const Kernel *kernel) {
    find_reads(&stretch->reads, kernel);
    for (int i = 0; i < kernel->stores.count; i++)
        PUSH(stretch->plan->arena, stretch->reads.buffers, kernel->stores.items[i].place.buffer);
}

Stretch *stretch_create(Plan *plan) {
    Stretch *stretch = NEW(plan->arena, Stretch);
    stretch->reads.plan = stretch->plan = plan;
    EXTEND(plan->arena, stretch->buffers, plan->buffers.count);
    for (int kernel = 0; kernel < plan->kernels.count; kernel++) {
        find_uses(stretch, plan->kernels.items[kernel]);
        for (int i = 0; i < stretch->reads.buffers.count; i++)
            stretch->buffers.items[stretch->reads.buffers.items[i]].all_uses++;
    }
    for (int id = 0; id < plan->planned_nodes; id++)
        PUSH(plan->arena, stretch->places, plan->places[id]);
    return stretch;
}

void stretch_restart(Stretch *stretch, Cut cut) {
    const Plan *plan = stretch->plan;
    EXTEND(plan->arena, stretch->nodes, plan->graph->nodes.count);
    EXTEND(plan->arena, stretch->buffers, plan->buffers.count);
    stretch->trial++;
    stretch->first_cut = cut;
    stretch->shortfall = 0;
    stretch->members.count = stretch->pieces.count = stretch->touched.count = 0;
}

int64_t stretch_shortfall(const Stretch *stretch) {
    return stretch->shortfall;
}

static BufferMark *buffer_mark(Stretch *stretch, int buffer) {
    BufferMark *mark = &stretch->buffers.items[buffer];
    if (mark->trial != stretch->trial) {
        *mark = (BufferMark){mark->all_uses, stretch->trial};
        PUSH(stretch->plan->arena, stretch->touched, buffer);
    }
    return mark;
}

static NodeMark *node_mark(Stretch *stretch, const Node *node) {
    NodeMark *mark = &stretch->nodes.items[node->id];
    if (mark->trial != stretch->trial)
        *mark = (NodeMark){stretch->trial};
    return mark;
}

static Cut cut_in_memory(Stretch *stretch, const Node *node, const Place *place) {
    const BufferMark *mark = &stretch->buffers.items[place->buffer];
    if (mark->trial != stretch->trial || !mark->step)
        return (Cut){0};
    for (int axis = 0; axis < node->shape.rank; axis++)
        if (place->layout.step[axis] == mark->stride && node->shape.dim[axis] == mark->extent)
            return (Cut){axis, mark->step};
    return (Cut){.shortfall = UNCUTTABLE};
}

static Cut implied_cut(Stretch *stretch, const Node *node);

static Cut cut_from_arguments(Stretch *stretch, const Node *node) {
    for (int i = 0; i < node->arg_count; i++) {
        const Cut cut = implied_cut(stretch, node->args[i]);
        if (!cut_is_whole(cut))
            return cut_of_reader(node, i, cut);
    }
    return (Cut){0};
}

/* Whole for a node that needs nothing of the stretch. */
static Cut implied_cut(Stretch *stretch, const Node *node) {
    NodeMark *mark = node_mark(stretch, node);
    if (mark->walk != stretch->walk) {
        const Place *place = plan_place(stretch->plan, node);
        mark->implied =
            place ? cut_in_memory(stretch, node, place) : cut_from_arguments(stretch, node);
        mark->walk = stretch->walk;
    }
    return mark->implied;
}

static Piece *refuse(Stretch *stretch, Cut cut) {
    if (!stretch->shortfall)
        stretch->shortfall = cut.shortfall ? cut.shortfall : UNCUTTABLE;
    return NULL;
}

static Piece *piece_of(Stretch *stretch, Node *node, Cut cut, bool is_produced) {
    Arena *arena = stretch->plan->arena;
    if (cut.shortfall || stretch->shortfall)
        return refuse(stretch, cut);
    if (cut_is_whole(cut))
        return cut_is_whole(implied_cut(stretch, node)) ? NULL : refuse(stretch, cut);
    NodeMark *mark = node_mark(stretch, node);
    for (Piece *known = mark->pieces; known; known = known->alternative)
        if (cuts_equal(known->cut, cut) && (known->args || !is_produced))
            return known;

    Piece piece = {node, cut};
    const Place *place = is_produced ? NULL : plan_place(stretch->plan, node);
    if (place) {
        const Cut stored = cut_in_memory(stretch, node, place);
        if ((!cut_is_whole(stored) && !cuts_equal(stored, cut)) || place->layout.step[cut.axis] < 0)
            return refuse(stretch, cut);
        buffer_mark(stretch, place->buffer)->is_cut = true;
    } else if (cut_suits(node, cut)) {
        piece.args = NEW_ARRAY(arena, Piece *, node->arg_count + 1);
        for (int i = 0; i < node->arg_count; i++)
            piece.args[i] = piece_of(stretch, node->args[i], cut_of_argument(node, i, cut), false);
    } else {
        return refuse(stretch, cut);
    }
    piece.alternative = mark->pieces;
    mark->pieces = arena_copy(arena, &piece, sizeof piece);
    PUSH(arena, stretch->pieces, mark->pieces);
    return mark->pieces;
}

/* Which argument of an epilogue's member is an earlier member, and which member that is. */
static int argument_in_epilogue(const Kernel *kernel, int member, int *earlier) {
    const Node *node = kernel->epilogue.items[member];
    for (int i = 0; node->kind != NODE_CONCAT && i < node->arg_count; i++)
        for (*earlier = member - 1; *earlier >= 0; --*earlier)
            if (kernel->epilogue.items[*earlier] == node->args[i])
                return i;
    *earlier = 0;
    return kernel->part;
}

/* A repair has the root of an earlier kernel, and the parts of a concat have one epilogue. */
static Cut cut_of_root(Stretch *stretch, const Kernel *kernel) {
    for (int member = 0; member < kernel->epilogue.count; member++) {
        const Node *node = kernel->epilogue.items[member];
        NodeMark *mark = node_mark(stretch, node);
        Cut cut = mark->pieces ? mark->pieces->cut : cut_from_arguments(stretch, node);
        mark->walk = stretch->walk;
        mark->implied = cut;
        if (cut_is_whole(cut))
            continue;
        for (int earlier; member && cut.step; member = earlier)
            cut = cut_of_argument(kernel->epilogue.items[member],
                                  argument_in_epilogue(kernel, member, &earlier), cut);
        return cut_is_whole(cut) ? (Cut){.shortfall = UNCUTTABLE} : cut;
    }
    return stretch->members.count ? (Cut){0} : stretch->first_cut;
}

static Piece *stored_piece(const Member *member, const Store *store) {
    int i = 0;
    while (member->kernel->epilogue.items[i] != store->node)
        i++;
    return member->epilogue[i];
}

static void add_store(Stretch *stretch, const Piece *piece, const Place *place) {
    const Shape *shape = &piece->node->shape;
    const int64_t stride = place->layout.step[piece->cut.axis],
                  extent = shape->dim[piece->cut.axis];
    BufferMark *mark = buffer_mark(stretch, place->buffer);
    if (stride <= 0 || plan_is_alarm(stretch->plan, place->buffer) ||
        (mark->step &&
         (mark->stride != stride || mark->extent != extent || mark->step != piece->cut.step))) {
        refuse(stretch, (Cut){0});
        return;
    }
    mark->is_cut = true;
    mark->stride = stride, mark->extent = extent, mark->step = piece->cut.step;
    const int64_t period = stride * extent, size = dtype_size(piece->node->dtype);
    mark->has_gaps |= stretch->plan->buffers.items[place->buffer].bytes % (period * size) != 0;
    for (int axis = 0; axis < shape->rank; axis++)
        mark->has_gaps |= axis != piece->cut.axis && place->layout.step[axis] % period &&
                          place->layout.step[axis] * (shape->dim[axis] - 1) >= stride;
}

Verdict stretch_add(Stretch *stretch, Kernel *kernel) {
    const Plan *plan = stretch->plan;
    stretch->walk++;
    const Cut cut = cut_of_root(stretch, kernel);
    stretch->walk++;
    if (kernel_updates_input(plan, kernel) ||
        (kernel->condition && !cut_is_whole(implied_cut(stretch, kernel->condition))))
        refuse(stretch, (Cut){0});
    else if (cut_is_whole(cut))
        return VERDICT_INDEPENDENT;

    Member member = {kernel, .epilogue = NEW_ARRAY(plan->arena, Piece *, kernel->epilogue.count)};
    member.work = piece_of(stretch, kernel->work, cut, true);
    member.epilogue[0] = piece_of(stretch, kernel->root, cut, true);
    for (int i = 1, earlier; i < kernel->epilogue.count && !stretch->shortfall; i++) {
        Node *node = kernel->epilogue.items[i];
        const int argument = argument_in_epilogue(kernel, i, &earlier);
        const Cut from = member.epilogue[earlier]->cut, own = cut_of_reader(node, argument, from);
        member.epilogue[i] = own.step && cuts_equal(cut_of_argument(node, argument, own), from)
                                 ? piece_of(stretch, node, own, true)
                                 : refuse(stretch, own);
    }
    for (int i = 0; i < kernel->stores.count && !stretch->shortfall; i++)
        add_store(stretch, stored_piece(&member, &kernel->stores.items[i]),
                  &kernel->stores.items[i].place);
    if (stretch->shortfall)
        return VERDICT_REFUSED;

    find_uses(stretch, kernel);
    for (int i = 0; i < stretch->reads.buffers.count; i++)
        buffer_mark(stretch, stretch->reads.buffers.items[i])->uses++;
    for (int i = 0; i < kernel->stores.count; i++)
        buffer_mark(stretch, kernel->stores.items[i].place.buffer)->is_busy |= !kernel->condition;
    PUSH(plan->arena, stretch->members, member);
    return VERDICT_JOINED;
}

static bool is_private(const Stretch *stretch, int buffer) {
    const BufferMark *mark = &stretch->buffers.items[buffer];
    return mark->step && !mark->has_gaps && buffer >= plan_first_temporary(stretch->plan) &&
           mark->uses == mark->all_uses;
}

StretchFacts stretch_facts(const Stretch *stretch) {
    StretchFacts facts = {.units = INT64_MAX};
    for (int i = 0; i < stretch->pieces.count; i++) {
        const Piece *piece = stretch->pieces.items[i];
        facts.units =
            min_of(facts.units, ceil_div(piece->node->shape.dim[piece->cut.axis], piece->cut.step));
    }
    for (int i = 0; i < stretch->members.count; i++) {
        const Piece *root = stretch->members.items[i].epilogue[0];
        const double halo = (double)root->node->shape.dim[root->cut.axis] / (double)root->cut.step -
                            (double)facts.units;
        facts.halo = halo > facts.halo ? halo : facts.halo;
    }
    for (int i = 0; i < stretch->touched.count; i++) {
        const int buffer = stretch->touched.items[i];
        const BufferMark *mark = &stretch->buffers.items[buffer];
        const int64_t bytes = stretch->plan->buffers.items[buffer].bytes;
        if (is_private(stretch, buffer)) {
            facts.private_bytes += mark->is_busy ? bytes : 0;
            facts.largest_private = max_of(facts.largest_private, mark->is_busy ? bytes : 0);
        } else if (mark->step && mark->extent != facts.units * mark->step) {
            return (StretchFacts){0};
        }
        facts.reread_bytes += mark->is_cut ? 0 : bytes;
    }
    return facts;
}

/* A private temporary shrinks along the cut, which brings what lies outside that axis closer. */
static Place private_place(Stretch *stretch, Place place, int64_t dropped) {
    Plan *plan = stretch->plan;
    BufferMark *mark = &stretch->buffers.items[place.buffer];
    const int64_t extent = mark->extent - dropped * mark->step;
    const int64_t period = mark->stride * mark->extent, shrinkage = period - mark->stride * extent;
    if (!mark->copy) {
        const int64_t bytes = plan->buffers.items[place.buffer].bytes / mark->extent * extent;
        mark->copy = plan_add_buffer(plan, bytes);
        plan->buffers.items[mark->copy].is_private = true;
    }
    place.buffer = mark->copy;
    place.layout.offset -= place.layout.offset / period * shrinkage;
    for (int axis = 0; axis < MAX_RANK; axis++)
        place.layout.step[axis] -= place.layout.step[axis] / period * shrinkage;
    return place;
}

static Place place_in_band(Stretch *stretch, const Piece *piece, Place place, int64_t dropped,
                           int depth) {
    if (is_private(stretch, place.buffer))
        return private_place(stretch, place, dropped);
    Plan *plan = stretch->plan;
    const int64_t advance =
        piece->cut.step * place.layout.step[piece->cut.axis] * dtype_size(piece->node->dtype);
    if (!advance)
        return place;
    Buffer window = plan->buffers.items[place.buffer];
    window.slides_over = window.slides ? window.slides_over : place.buffer;
    window.slides = true;
    window.advance[depth] = advance;
    window.bytes -= dropped * advance;
    window.alignment = (int)greatest_common_divisor(window.alignment, advance);
    for (place.buffer = stretch->buffers.count; place.buffer < plan->buffers.count;
         place.buffer++) {
        const Buffer *known = &plan->buffers.items[place.buffer];
        if (known->slides && known->slides_over == window.slides_over &&
            !memcmp(known->advance, window.advance, sizeof window.advance))
            return place;
    }
    PUSH(plan->arena, plan->buffers, window);
    return place;
}

static void cut_piece(Stretch *stretch, Piece *piece, int64_t dropped, int depth) {
    Plan *plan = stretch->plan;
    const Node *node = piece->node;
    const Node loaded = {.kind = NODE_INPUT,
                         .dtype = node->dtype,
                         .shape = node->shape,
                         .varies = true,
                         .index = plan->graph->nodes.count};
    Node **args = NEW_ARRAY(plan->arena, Node *, node->arg_count + 1);
    for (int i = 0; piece->args && i < node->arg_count; i++)
        args[i] = piece->args[i] ? piece->args[i]->band : node->args[i];
    piece->band = band_of(plan->graph, piece->args ? node : &loaded, piece->cut, dropped, args);
    EXTEND(plan->arena, stretch->places, plan->graph->nodes.count);
    plan->places = stretch->places.items;
    plan->planned_nodes = stretch->places.count;
    if (plan_place(plan, node)) {
        const Place place = place_in_band(stretch, piece, *plan_place(plan, node), dropped, depth);
        piece->band->stored = true;
        plan->places[piece->band->id] = arena_copy(plan->arena, &place, sizeof place);
    }
}

static void cut_kernel(Stretch *stretch, const Member *member, int64_t dropped, int depth) {
    Arena *arena = stretch->plan->arena;
    Kernel band = *member->kernel;
    band.root = member->epilogue[0]->band;
    band.work = member->work->band;
    band.epilogue = (__typeof__(band.epilogue)){0};
    band.stores = (__typeof__(band.stores)){0};
    for (int i = 0; i < member->kernel->epilogue.count; i++)
        PUSH(arena, band.epilogue, member->epilogue[i]->band);
    for (int i = 0; i < member->kernel->stores.count; i++) {
        const Store *store = &member->kernel->stores.items[i];
        const Piece *piece = stored_piece(member, store);
        const char *reason = is_private(stretch, store->place.buffer) ? NULL : store->reason;
        PUSH(arena, band.stores,
             (Store){piece->band, place_in_band(stretch, piece, store->place, dropped, depth),
                     reason});
    }
    *member->kernel = band;
}

void stretch_cut(Stretch *stretch, const Bands *bands, int depth) {
    const int64_t dropped = bands->level[depth].units - bands->level[depth].units_each;
    graph_stop_sharing(stretch->plan->graph);
    for (int i = 0; i < stretch->pieces.count; i++)
        cut_piece(stretch, stretch->pieces.items[i], dropped, depth);
    for (int i = 0; i < stretch->members.count; i++) {
        cut_kernel(stretch, &stretch->members.items[i], dropped, depth);
        stretch->members.items[i].kernel->bands = bands;
    }
    EXTEND(stretch->plan->arena, stretch->buffers, stretch->plan->buffers.count);
    for (int i = 0; i < stretch->touched.count; i++) {
        const BufferMark *mark = &stretch->buffers.items[stretch->touched.items[i]];
        if (mark->copy)
            stretch->buffers.items[mark->copy].all_uses = mark->all_uses;
    }
    graph_stop_sharing(stretch->plan->graph);
}
