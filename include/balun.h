/* Balun: build or load a tensor program, compile it, and run it on your own buffers. */
#ifndef BALUN_H
#define BALUN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BALUN_API __attribute__((visibility("default")))

typedef enum balun_status {
    BALUN_OK,
    BALUN_INVALID,     /* A bad argument or program. */
    BALUN_UNSUPPORTED, /* A valid program that Balun cannot compile. */
    BALUN_NO_MEMORY,
    BALUN_TOOLCHAIN, /* The C compiler, NVRTC or the kernel cache is missing or failed. */
    BALUN_DEVICE,    /* The GPU or its driver is missing or failed. */
    BALUN_INTERNAL,  /* A bug in Balun. */
} balun_status;

/* Why the latest failing call on this thread failed, and what to do about it. */
BALUN_API const char *balun_error_message(void);

#ifdef __cplusplus
}
#endif
#endif
