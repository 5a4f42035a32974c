#include "cuda/geometry.h"

static bool slides(const Product *product) {
    for (int i = 0; i < product->m.count; i++)
        if (sliding_along(product->a, product->m.axis[i], product->k).tap.count)
            return true;
    return false;
}

bool has_windows(const Matmul *matmul) {
    const Product transposed = product_transposed(matmul->product);
    return slides(&matmul->product) || slides(&transposed);
}

static Axes last_of(Axes axes) {
    return axes.count ? AXES(axes.axis[axes.count - 1]) : axes;
}

bool find_geometry(const Matmul *matmul, int sides, Geometry *geometry) {
    /* The pixels are the operand with windows, or else the larger. */
    const Product transposed = product_transposed(matmul->product);
    const bool swap = has_windows(matmul) ? slides(&transposed) : matmul->n > matmul->m;
    const Product product = swap ? transposed : matmul->product;
    const bool along_k = swap ? matmul->b_along_k : matmul->a_along_k;
    const Emitter *probe = emitter_start(matmul->schedule, matmul->kernel);
    const Shape *shape = &product.a->shape;
    const Sliding none = {.stride = 1, .dilation = 1};
    *geometry = (Geometry){product, {none, none}, .along_k = along_k};
    geometry->x = sides ? last_of(product.m) : best_lane_axes(probe, NULL, true, product.m);
    geometry->y = last_of(axes_without(product.m, geometry->x));
    geometry->images = axes_without(product.m, axes_joined(geometry->y, geometry->x));
    const Axes position[2] = {geometry->y, geometry->x};
    geometry->k = product.k;
    for (int side = 2 - sides; side < 2; side++) {
        if (position[side].count)
            geometry->sliding[side] = sliding_along(product.a, position[side].axis[0], geometry->k);
        geometry->k = axes_without(geometry->k, geometry->sliding[side].tap);
    }
    if (sides && !geometry->sliding[2 - sides].tap.count)
        return false;

    for (int side = 0; side < 2; side++) {
        geometry->extent[side] = axes_extent(position[side], shape);
        geometry->taps[side] = axes_extent(geometry->sliding[side].tap, shape);
    }
    geometry->image_count = axes_extent(geometry->images, shape);
    geometry->k_length = axes_extent(geometry->k, shape);
    const bool in_fours =
        geometry->k.count < 2 || axes_extent(last_of(geometry->k), shape) % 4 == 0;
    geometry->k_lanes = in_fours ? 4 : 1;
    geometry->filters = axes_extent(product.n, shape);
    const LaneFit along_x = lane_fit(probe, NULL, geometry->x);
    /* A short innermost axis of filters, as the phases of a transposed convolution, does not count.
     */
    const Axes inner = last_of(product.n);
    const bool is_closer = along_x.cost <= lane_fit(probe, NULL, inner).cost;
    geometry->turned = is_closer || axes_extent(inner, shape) < 8;
    geometry->paired = is_closer && along_x.width > 1;
    return true;
}

Node *pixels_of(Graph *graph, const Geometry *geometry) {
    Node *rows = without_windows(graph, geometry->product.a, geometry->sliding[0]);
    return without_windows(graph, rows, geometry->sliding[1]);
}

void emit_geometry(Emitter *emitter, const Geometry *geometry, int k_lanes, int store_lanes) {
    const Constant constants[] = {
        {"FILTERS", geometry->filters},
        {"K", geometry->k_length},
        {"TAPS_Y", geometry->taps[0]},
        {"TAPS_X", geometry->taps[1]},
        {"STRIDE_Y", geometry->sliding[0].stride},
        {"STRIDE_X", geometry->sliding[1].stride},
        {"DILATION_Y", geometry->sliding[0].dilation},
        {"DILATION_X", geometry->sliding[1].dilation},
    };
    emit_each(emit_constant, emitter, constants, COUNT_OF(constants));
    emit_size(emitter, "IMAGES", geometry->image_count);
    emit_size(emitter, "HEIGHT", geometry->extent[0]);
    emit_size(emitter, "WIDTH", geometry->extent[1]);

    const Product *product = &geometry->product;
    Frame frame = {{{"batch", product->batch},
                    {"image", geometry->images},
                    {"y", geometry->y},
                    {"x", geometry->x},
                    {"k", geometry->k}},
                   .along = 4,
                   .lanes = k_lanes,
                   .loads_zeros = true};
    emit_load_hook(emitter, "load_pixels", pixels_of(emitter->schedule->plan->graph, geometry),
                   &frame);
    frame.coordinate[4] = (Coordinate){"filter", product->n};
    frame.along = geometry->paired ? 3 : 4;
    frame.lanes = store_lanes;
    emit_store_hook(emitter, "store", &frame);
}
