/* The _foreach_ operators, which optimisers use: an operator on each item of some lists in turn. */
#include "lower/operator.h"

#include <string.h>

static const char prefix[] = "_foreach_";

bool is_foreach(const char *name) {
    return !strncmp(name, prefix, strlen(prefix));
}

/* The two forms differ in a keyword and a name. */
static Value single_call(const Call *caller, const char *name, Value *arguments, int count) {
    if ((!strcmp(name, "addcmul") || !strcmp(name, "addcdiv")) && count == 4)
        arguments[3].keyword = "value";
    return apply_operator(caller, strcmp(name, "norm") ? name : "linalg_vector_norm", arguments,
                          count);
}

Value lower_foreach(const Call *caller, const char *name, const Value *arguments, int count) {
    DEMAND(count <= MAX_PARAMETERS, "there are too many arguments");
    int length = 0;
    for (int i = 0; i < count; i++) {
        if (arguments[i].kind != VALUE_LIST)
            continue;
        DEMAND(!length || arguments[i].count == length, "the lists must have one length");
        length = arguments[i].count;
        DEMAND(length, "a list is empty");
    }
    DEMAND(length, "there must be a list");
    Value *results = NEW_ARRAY(caller->graph->arena, Value, length);
    for (int item = 0; item < length; item++) {
        Value own[MAX_PARAMETERS];
        for (int i = 0; i < count; i++) {
            own[i] = arguments[i].kind == VALUE_LIST ? arguments[i].items[item] : arguments[i];
            own[i].keyword = arguments[i].keyword;
        }
        results[item] = single_call(caller, name + strlen(prefix), own, count);
        DEMAND(results[item].tensor, "the operator must have one result");
        check_shape(&results[item].tensor->shape);
    }
    return (Value){VALUE_LIST, .count = length, .items = results};
}
