/* Packs a loop's weights in a launch of its own, which runs only once if they are frozen. */
#include "cpu/kernels/loop_weights.h"

INLINE void run(const Args *args, const Team *team) {
    pack_weights(args, team);
}
