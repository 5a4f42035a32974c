/* Packs all of a frozen b, once, as contract_packed.c reads it: [batch][panel][k][column]. */
#include "cpu/kernels/operands.h"

INLINE void run(const Args *args, const Team *team) {
    const idx panels = blocks_in(N, PANEL_WIDTH);
    const Range tasks = share_of(team, BATCH * panels);
    for (idx task = tasks.first; task < tasks.end; task++)
        pack_b(args, task / panels, (Range){0, K}, block_of(task % panels, PANEL_WIDTH, N),
               (Panels){(float *)PANELS + task * PANEL_FLOATS, PANEL_WIDTH, PANEL_WIDTH,
                        PANEL_FLOATS});
}
