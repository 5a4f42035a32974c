/* A program: what callers hand over. It is a list of terms, each made of earlier ones, and knows
 * only their syntax. What an operator means, and whether a call makes sense, is for src/lower. */
#ifndef BALUN_PROGRAM_PROGRAM_H
#define BALUN_PROGRAM_PROGRAM_H

#include "base/text.h"

enum {
    PROGRAM_FORMAT = 1,
    MAX_NAME_LENGTH = 128, /* Strings too. */
    MAX_NESTING = 32,
    MAX_TERMS = 1 << 22,
};

typedef enum TermKind {
    TERM_NONE,
    TERM_BOOLEAN,    /* `integer` */
    TERM_INTEGER,    /* `integer` */
    TERM_REAL,       /* `real` */
    TERM_STRING,     /* `word` */
    TERM_LIST,       /* Its parts. */
    TERM_KEYWORD,    /* `word` = parts[0], in a call. */
    TERM_ARITHMETIC, /* parts[0] and parts[1], with the sign in `integer`. */
    TERM_ITEM,       /* Item `integer` of parts[0]. */
    /* The rest have a statement of their own in the text form. */
    TERM_SIZE,
    TERM_INPUT, /* Of the element type `word` and the shape parts[0]. */
    TERM_CALL,  /* The operator `word`, of its parts. */
} TermKind;

typedef struct Term {
    TermKind kind;
    const char *name; /* What the program calls it, if anything. */
    int line;         /* In the text that it came from, or 0. */
    int64_t integer;
    double real;
    const char *word;
    int count;
    const int *parts;
    int nesting, spelled_terms; /* Of its expression when written out; set by program_add. */
    bool updated;               /* Of an input; set by program_update. */
} Term;

/* An output, or with `input` an update. */
typedef struct Effect {
    int term, input, line;
} Effect;

typedef struct Name {
    const char *name;
    int term;
} Name;

/* Start one as `Program program = {.arena = arena}`. */
typedef struct Program {
    Arena *arena;
    LIST(Term) terms;
    LIST(int) inputs;
    LIST(Effect) outputs, updates;
    int line; /* Given to whatever is added next. */
    Name *names;
    int name_count, name_capacity;
} Program;

/* These copy what they keep, and fail as invalid on whatever the text form could not spell. */
int program_add(Program *program, Term term);
void program_name(Program *program, int term, const char *name);
void program_output(Program *program, int term);
void program_update(Program *program, int input, int term);

/* The term with this name, or -1. */
int program_find(const Program *program, const char *name);

/* Fails unless the text form can spell this name or string. */
void check_name(const char *word);

/* How many characters at the start of `text` form a name. */
size_t name_length(const char *text);

/* The term that none, true, false, inf or nan stands for, or null. */
const Term *literal_named(const char *name);

/* Fills an empty program from its text form. */
void program_parse(Program *program, const char *text);
void program_print(const Program *program, Text *text);

/* Conversions that ignore the host's locale. Printing reads back to the same bits. */
double real_parse(const char *text, char **end);
void real_print(double value, Text *text);

#endif
