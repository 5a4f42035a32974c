/* Windows that slide along an axis, as convolutions and pools have. */
#ifndef BALUN_LOWER_WINDOW_H
#define BALUN_LOWER_WINDOW_H

#include "lower/operator.h"

enum { MAX_SPATIAL = 3 };

/* Tap t of window i is the element i * stride - padding + t * dilation. */
typedef struct Window {
    int64_t count, taps, stride, padding, dilation;
} Window;

/* One axis's entry in a list that has one for each of `axes`, or one for all. */
static inline int64_t window_argument(const Value *list, const char *what, int axis, int axes,
                                      int64_t least) {
    DEMAND(list->count == 1 || list->count == axes, "the %s must have 1 or %d values", what, axes);
    const int64_t value = list->items[list->count == 1 ? 0 : axis].integer;
    DEMAND(value >= least, "the %s must be at least %lld", what, (long long)least);
    if (value > MAX_WINDOW)
        fail(BALUN_UNSUPPORTED, "the %s can be at most %d", what, MAX_WINDOW);
    return value;
}

static inline int64_t window_span(const Window *window) {
    return (window->taps - 1) * window->dilation + 1;
}

/* With `overhang` a last window may pass the padding's end, if it starts before the input's. */
static inline int64_t window_count(const Window *window, int64_t extent, bool overhang) {
    const int64_t room = extent + 2 * window->padding - window_span(window);
    int64_t count = (overhang ? ceil_div : floor_div)(room, window->stride) + 1;
    count -= overhang && (count - 1) * window->stride >= extent + window->padding;
    DEMAND(count > 0, "a window that spans %lld does not fit in a padded axis of size %lld",
           (long long)window_span(window), (long long)(extent + 2 * window->padding));
    return count;
}

static inline Affine window_index(const Window *window, int position_axis, int tap_axis) {
    Affine index = {-window->padding};
    index.step[position_axis] = window->stride;
    index.step[tap_axis] = window->dilation;
    return index;
}

#endif
