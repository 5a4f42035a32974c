#include "api/overlap.h"

#include <stdlib.h>

static int by_start(const void *a, const void *b) {
    const uintptr_t first = ((const Span *)a)->start, second = ((const Span *)b)->start;
    return (first > second) - (first < second);
}

bool spans_conflict(Span *spans, int count) {
    qsort(spans, (size_t)count, sizeof *spans, by_start);
    uintptr_t any_end = 0, written_end = 0;
    for (const Span *span = spans; span < spans + count; span++) {
        if (span->bytes && span->start < (span->written ? any_end : written_end))
            return true;
        const uintptr_t end = span->start + span->bytes;
        any_end = end > any_end ? end : any_end;
        written_end = span->written && end > written_end ? end : written_end;
    }
    return false;
}
