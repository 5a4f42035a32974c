/* A product's operands are packed as 32-bit words. A word is a float or, with PAIRS, two bfloat16
 * values that are neighbours in the sum. Hooks give those as floats, whose low halves are zero. */
#ifndef BALUN_CPU_KERNELS_WORDS_H
#define BALUN_CPU_KERNELS_WORDS_H

#include "cpu/kernels/prelude.h"

#ifndef PAIRS
#define PAIRS 0
#endif
#define PER_WORD (PAIRS ? 2 : 1)

/* Of the lanes of `first` followed by `second`. */
INLINE vf neighbours_as_pairs(vf first, vf second) {
    return as_pairs(v_unzip(first, second, 0), v_unzip(first, second, 1));
}

INLINE vf v_fma_words(vf a_words, vf b_words, vf sums) {
    return PAIRS ? v_fma_pairs(a_words, b_words, sums) : v_fma(a_words, b_words, sums);
}

#endif
