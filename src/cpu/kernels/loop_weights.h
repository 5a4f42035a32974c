/* A loop's weights, packed for the microkernel as panels of NR columns. */
#ifndef BALUN_CPU_KERNELS_LOOP_WEIGHTS_H
#define BALUN_CPU_KERNELS_LOOP_WEIGHTS_H

#include "cpu/kernels/microkernel.h"
#include "cpu/kernels/pack.h"

#define PANELS ((WIDTH + NR - 1) / NR)
#define PANEL_FLOATS (WIDTH * NR + LANES)

INLINE float *weight_panel(const Args *args, int gate, idx panel) {
    return (float *)WEIGHTS + (panel * GATES + gate) * PANEL_FLOATS;
}

#if PACKS_WEIGHTS

INLINE void load_weight_line(const Args *args, idx gate, idx line, idx tap, idx run, idx at,
                             lanes_t live, float *result) {
    load_weight(args, (int)gate, WEIGHTS_ALONG_K ? at : line, WEIGHTS_ALONG_K ? line : at, live,
                result);
}

INLINE void pack_panel(const Args *args, int gate, idx panel) {
    const Range depths = {0, WIDTH}, columns = block_of(panel, NR, WIDTH);
    const Panels to = {weight_panel(args, gate, panel), NR, ONE_PANEL, 0};
    if (range_size(columns) < NR)
        clear(to.start, PANEL_FLOATS * sizeof(float));
    if (WEIGHTS_ALONG_K)
        pack_transposed(args, (Source){load_weight_line, 1, WIDTH, gate, columns, depths}, to);
    else
        pack_lines(args, (Source){load_weight_line, 1, WIDTH, gate, depths, columns}, to);
}

INLINE void pack_weights(const Args *args, const Team *team) {
    const Range panels = share_of(team, PANELS);
    for (int gate = 0; gate < GATES; gate++)
        for (idx panel = panels.first; panel < panels.end; panel++)
            pack_panel(args, gate, panel);
}

#endif
#endif
