/* A direct convolution with so few filters that loading pixels would take longer than multiplying
 * them. A tile is a stack of STACK rows, one vector wide, for all MR filters, and each vector of
 * pixels serves every row whose window holds it. */
#include "cpu/kernels/convolution.h"

/* The taps of one column of the filter that read the same plane. */
#define PLANE_TAPS ((TAPS_Y + PLANES_Y - 1) / PLANES_Y)

/* Here a run is all the taps of a few channels. */
#define RUN_CHANNELS blocks_in(LONGEST_RUN, TAPS)

typedef struct Stack {
    vf sums[STACK][MR];
} Stack;

INLINE void add_column(Stack *stack, const float *pixels, idx pitch, const float *weights,
                       idx weight_step, int taps) {
    vf splats[PLANE_TAPS][MR];
    UNROLL
    for (int i = 0; i < taps * MR; i++)
        splats[i / MR][i % MR] = v_splat(weights[i / MR * weight_step + i % MR]);
    UNROLL
    for (int line = 0; line < STACK + (taps - 1) * SHIFT_Y; line++, pixels += pitch) {
        const vf values = v_load(pixels);
        UNROLL
        for (int i = 0; i < taps * MR; i++) {
            const int row = line - i / MR * SHIFT_Y;
            if (row >= 0 && row < STACK)
                stack->sums[row][i % MR] =
                    v_fma(splats[i / MR][i % MR], values, stack->sums[row][i % MR]);
        }
    }
}

MICROKERNEL void convolve_stack(Stack *result, bool adds, const Tap *taps, const float *patch,
                                idx pitch, idx count, idx channels, idx channel_step,
                                const float *panel) {
    Stack stack;
    UNROLL
    for (int i = 0; i < STACK * MR; i++)
        stack.sums[i / MR][i % MR] = v_splat(0);
    for (idx channel = 0; channel < count; channel++, patch += channel_step, panel += MR) {
        NO_UNROLL
        for (int i = 0; i < TAPS_Z * TAPS_X; i++) {
            UNROLL
            for (int y = 0; y < PLANES_Y; y++) {
                const Tap first = taps[(i / TAPS_X * TAPS_Y + y) * TAPS_X + i % TAPS_X];
                add_column(&stack, patch + first.pixels, pitch, panel + first.weights,
                           channels * PLANES_Y * TAPS_X * MR, (TAPS_Y - 1 - y) / PLANES_Y + 1);
            }
        }
    }
    UNROLL
    for (int i = 0; i < STACK * MR; i++)
        result->sums[i / MR][i % MR] =
            adds ? result->sums[i / MR][i % MR] + stack.sums[i / MR][i % MR]
                 : stack.sums[i / MR][i % MR];
}

INLINE void convolve(const Args *args, Scratch *scratch, const Task *task, idx panel, idx phase,
                     Coming *coming) {
    for (idx y = task->rows.first; y < task->rows.end; y += STACK) {
        for (idx x = task->columns.first; x < task->columns.end; x += LANES) {
            Stack stack;
            prefetch_patch(args, coming, scratch->patch);
            const float *const pixels =
                &scratch->patch[(y - task->rows.first) * PITCH + x - task->columns.first];
            NO_UNROLL
            for (idx channel = 0; channel < CHANNELS; channel += RUN_CHANNELS)
                convolve_stack(&stack, channel > 0, scratch->taps->at,
                               pixels + channel * CHANNEL_STEP, PITCH,
                               least(RUN_CHANNELS, CHANNELS - channel), CHANNELS, CHANNEL_STEP,
                               filter_panel(args, task->group, phase, panel) + channel * MR);
            const lanes_t live = lanes_below(task->columns.end - x);
            NO_UNROLL
            for (idx filter = 0; filter < MR; filter++) {
                for (idx row = 0; row < least(STACK, task->rows.end - y); row++) {
                    const float *const sums = (const float *)&stack.sums[row][filter];
                    if (PREFETCH_OUTPUT)
                        store(PREFETCHING(args), task->image, task->group, filter, phase,
                              y + row + STACK, x, ALL_LANES, sums);
                    store(args, task->image, task->group, filter, phase, y + row, x, live, sums);
                }
            }
        }
    }
}
