#include "base/failure.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local jmp_buf *innermost;
static _Thread_local balun_status latest_status;
static _Thread_local char latest_message[MESSAGE_CAPACITY];

balun_status attempt(void (*body)(void *context), void *context) {
    jmp_buf *const outer = innermost;
    jmp_buf landing;
    if (setjmp(landing)) {
        innermost = outer;
        return latest_status;
    }
    innermost = &landing;
    body(context);
    innermost = outer;
    return BALUN_OK;
}

void fail(balun_status status, const char *format, ...) {
    char message[MESSAGE_CAPACITY];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(latest_message, message, sizeof message);
    latest_status = status;
    longjmp(*innermost, 1);
}

const char *balun_error_message(void) {
    return latest_message;
}
