/* Transforms frozen filters, in a launch that runs once. */
#include "cpu/kernels/winograd_filters.h"

INLINE void run(const Args *args, const Team *team) {
    prepare_filters(args, team);
}
