/* The part of DLPack 1.3's binary interface that borrows a tensor and finds the current stream. */
#ifndef BALUN_DLPACK_H
#define BALUN_DLPACK_H

#include <stdint.h>

enum { DLPACK_MAJOR_VERSION = 1, DLPACK_CUDA = 2 };

typedef struct DLTensor {
    void *data;
    int32_t device_type, device_index;
    int32_t rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *sizes, *strides;
    uint64_t byte_offset;
} DLTensor;

/* Its functions return 0, or else have set a Python exception. */
typedef struct DLPackExchange {
    uint32_t major_version, minor_version;
    void *unused[4];
    int (*borrow)(void *object, DLTensor *tensor);
    int (*current_stream)(int32_t device_type, int32_t device_index, void **stream);
} DLPackExchange;

#endif
