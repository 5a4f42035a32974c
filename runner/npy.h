/* NumPy's .npy files. */
#ifndef BALUN_RUNNER_NPY_H
#define BALUN_RUNNER_NPY_H

#include "base/arena.h"
#include "base/failure.h"

/* Reads format 1, 2 or 3, in either byte order and either axis order, as a row-major tensor. A type
 * that Balun lacks keeps NumPy's code for it, such as "<c8", and has no data. */
balun_tensor npy_read(Arena *arena, const char *path);

/* NumPy has no bfloat16, so that is widened to float32. */
void npy_write(Arena *arena, const char *path, const balun_tensor *tensor);

/* Zeroed memory on a cache line's boundary, where kernels are quickest. */
void *tensor_memory(Arena *arena, size_t bytes);

#endif
