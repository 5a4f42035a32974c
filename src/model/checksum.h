/* XXH64 with a seed of 0, as `xxhsum` computes it. It keeps up with memory. */
#ifndef BALUN_MODEL_CHECKSUM_H
#define BALUN_MODEL_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

uint64_t checksum(const void *bytes, size_t length);

#endif
