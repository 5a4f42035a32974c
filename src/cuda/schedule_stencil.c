/* Convolutions with very few filters: see kernels/contract_stencil.cu. */
#include "base/integers.h"
#include "cuda/geometry.h"

bool schedule_stencil(const Matmul *matmul) {
    enum { MOST_FILTERS = 3, MOST_TAPS = 128, LONGEST_K = 256, STENCIL_THREADS = 256 };
    Geometry geometry;
    if (min_of(matmul->m, matmul->n) > MOST_FILTERS || !has_windows(matmul) ||
        !(find_geometry(matmul, 2, &geometry) || find_geometry(matmul, 1, &geometry)) ||
        geometry.taps[0] * geometry.taps[1] > MOST_TAPS || geometry.k_length > LONGEST_K ||
        max_of(geometry.sliding[0].stride, geometry.sliding[0].dilation) > 8)
        return false;
    const Product *product = &geometry.product;
    const int64_t height = geometry.extent[0];
    const int most_rows = tuned(matmul->gpu, "stencil_rows",
                                geometry.taps[0] * geometry.sliding[0].stride <= 3 ? 16 : 8);
    const int64_t rows = sizes_vary(matmul->schedule)
                             ? min_of(size_class(height), most_rows)
                             : ceil_div(height, ceil_div(height, most_rows));
    const int64_t threads = matmul->batch * geometry.image_count * geometry.filters *
                            ceil_div(height, rows) * geometry.extent[1];

    Emitter *emitter = emitter_start(matmul->schedule, matmul->kernel);
    reserve_index(emitter, threads);
    emit_constant(emitter, "TF32", matmul->kernel->root->tf32);
    emit_size(emitter, "BATCH", matmul->batch);
    emit_constant(emitter, "ROWS", rows);
    emit_constant(emitter, "BATCH_INNERMOST",
                  matmul->batch > 1 && lane_fit(emitter, NULL, product->batch).cost <
                                           lane_fit(emitter, NULL, geometry.x).cost);
    emit_geometry(emitter, &geometry, 1, 1);
    const Axes taps = axes_joined(geometry.sliding[0].tap, geometry.sliding[1].tap);
    emit_load_hook(
        emitter, "load_filter", product->b,
        &(Frame){
            {{"batch", product->batch}, {"filter", product->n}, {"tap", taps}, {"k", geometry.k}},
            .lanes = 1});
    finish_launch(matmul->gpu, emitter, "contract, as a stencil", "contract_stencil.cu",
                  (Grid){ceil_div(threads, STENCIL_THREADS), STENCIL_THREADS});
    return true;
}
