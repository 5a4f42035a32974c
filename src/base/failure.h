/* Errors. Code inside the library reports one with fail(), which unwinds to the nearest attempt()
 * on its thread. Nothing leaks on the way because memory and handles belong to arenas. */
#ifndef BALUN_BASE_FAILURE_H
#define BALUN_BASE_FAILURE_H

#include "balun.h"

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

enum { MESSAGE_CAPACITY = 2048 };

/* Runs body(context) and returns BALUN_OK, or the status that it failed with. Attempts nest. */
balun_status attempt(void (*body)(void *context), void *context);

/* The arguments may include balun_error_message(), to add to an inner attempt's message. */
_Noreturn void fail(balun_status status, const char *format, ...) PRINTF_LIKE(2);

/* Fails as an inner attempt did, if it did, once its caller has tidied up. */
static inline void pass_on(balun_status status) {
    if (status)
        fail(status, "%s", balun_error_message());
}

/* For a caller that can do without an inner attempt: these two say nothing about what it tried. */
static inline balun_status pass_on_if_fatal(balun_status status) {
    pass_on(status == BALUN_NO_MEMORY || status == BALUN_INTERRUPTED ? status : BALUN_OK);
    return status;
}

/* States an invariant of Balun's own, without aborting the host when it is broken. */
#define REQUIRE(condition)                                                                         \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : fail(BALUN_INTERNAL, "internal error in %s: %s does not hold; please report it",        \
                __func__, #condition))

#endif
