/* Real numbers as text, with a decimal point whatever locale the host has chosen. */
#include "program/program.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static locale_t enter_c_locale(void) {
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        fail(BALUN_NO_MEMORY, "out of memory");
    return uselocale(plain);
}

static void leave_c_locale(locale_t previous) {
    freelocale(uselocale(previous));
}

double real_parse(const char *text, char **end) {
    const locale_t previous = enter_c_locale();
    const double value = strtod(text, end);
    leave_c_locale(previous);
    return value;
}

void real_print(double value, Text *text) {
    char digits[32] = "nan";
    const locale_t previous = enter_c_locale();
    for (int precision = 15; !isnan(value) && strtod(digits, NULL) != value; precision++)
        snprintf(digits, sizeof digits, "%.*g", precision, value);
    leave_c_locale(previous);
    text_add(text, "%s%s", digits, strpbrk(digits, ".en") ? "" : ".0");
}
