#include "program/program.h"

#include "base/integers.h"

#include <math.h>
#include <string.h>

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

size_t name_length(const char *text) {
    return *text && strchr(LETTERS, *text) ? strspn(text, LETTERS "0123456789") : 0;
}

const Term *literal_named(const char *name) {
    static const Term literals[] = {
        {TERM_NONE, .word = "none"},
        {TERM_BOOLEAN, .word = "false"},
        {TERM_BOOLEAN, .word = "true", .integer = 1},
        {TERM_REAL, .word = "inf", .real = INFINITY},
        {TERM_REAL, .word = "nan", .real = NAN},
    };
    for (int i = 0; i < COUNT_OF(literals); i++)
        if (!strcmp(literals[i].word, name))
            return &literals[i];
    return NULL;
}

void check_name(const char *word) {
    if (!word)
        fail(BALUN_INVALID, "a name or string is null");
    const size_t length = name_length(word);
    if (!length || word[length] || length > MAX_NAME_LENGTH)
        fail(BALUN_INVALID,
             "'%.40s' is not a valid name or string: use 1 to %d letters, digits and underscores, "
             "with no digit first",
             word, MAX_NAME_LENGTH);
}

static const char *copy_word(Program *program, const char *word) {
    check_name(word);
    return arena_copy(program->arena, word, strlen(word) + 1);
}

static Name *find_slot(const Program *program, const char *name) {
    const uint64_t mask = (uint64_t)program->name_capacity - 1;
    uint64_t at = hash_bytes(HASH_SEED, name, strlen(name)) & mask;
    while (program->names[at].name && strcmp(program->names[at].name, name) != 0)
        at = (at + 1) & mask;
    return &program->names[at];
}

int program_find(const Program *program, const char *name) {
    const Name *slot = program->name_count ? find_slot(program, name) : NULL;
    return slot && slot->name ? slot->term : -1;
}

void program_name(Program *program, int term, const char *name) {
    name = copy_word(program, name);
    if (literal_named(name) || program_find(program, name) >= 0)
        fail(BALUN_INVALID, "the name '%s' is already taken", name);
    if (2 * program->name_count >= program->name_capacity) {
        const Name *old = program->names;
        const int old_capacity = program->name_capacity;
        const int capacity = old_capacity ? 4 * old_capacity : 16;
        program->names = NEW_ARRAY(program->arena, Name, capacity);
        program->name_capacity = capacity;
        for (int i = 0; i < old_capacity; i++)
            if (old[i].name)
                *find_slot(program, old[i].name) = old[i];
    }
    *find_slot(program, name) = (Name){name, term};
    program->name_count++;
    if (!program->terms.items[term].name)
        program->terms.items[term].name = name;
}

static const Term *checked_term(const Program *program, int index, bool keyword_allowed) {
    if (index < 0 || index >= program->terms.count)
        fail(BALUN_INVALID, "%d is not a value of this program", index);
    const Term *term = &program->terms.items[index];
    if (term->kind == TERM_KEYWORD && !keyword_allowed)
        fail(BALUN_INVALID, "the keyword '%s' can only be an operator's argument", term->word);
    return term;
}

/* Bounds the recursion and the output of the printer, however a builder shares its terms. */
static void measure(const Program *program, Term *term) {
    term->nesting = term->spelled_terms = 1;
    for (int i = 0; i < term->count; i++) {
        const Term *part = checked_term(program, term->parts[i], term->kind == TERM_CALL);
        const bool by_name = part->name || part->kind >= TERM_SIZE;
        term->nesting = (int)max_of(term->nesting, 1 + (by_name ? 1 : part->nesting));
        term->spelled_terms += by_name ? 1 : part->spelled_terms;
        if (term->nesting > MAX_NESTING || term->spelled_terms > MAX_TERMS)
            fail(BALUN_INVALID, "an expression is more than %d deep or %d terms long", MAX_NESTING,
                 MAX_TERMS);
    }
}

int program_add(Program *program, Term term) {
    if (program->terms.count == MAX_TERMS)
        fail(BALUN_INVALID, "a program may have at most %d terms", MAX_TERMS);
    if (term.count < 0 || (term.count && !term.parts))
        fail(BALUN_INVALID, "a list of %d values is null or of negative length", term.count);
    if (term.kind == TERM_ARITHMETIC && (!term.integer || !strchr("+-*/%", (int)term.integer)))
        fail(BALUN_INVALID, "the sign of an arithmetic operation must be one of + - * / %%");
    if (term.kind == TERM_ITEM && term.integer < 0)
        fail(BALUN_INVALID, "an item's index cannot be negative");
    measure(program, &term);

    const bool has_word = term.kind == TERM_STRING || term.kind == TERM_KEYWORD ||
                          term.kind == TERM_INPUT || term.kind == TERM_CALL;
    const char *name = term.name;
    term.name = NULL;
    term.word = has_word ? copy_word(program, term.word) : NULL;
    term.parts = arena_copy(program->arena, term.parts, (size_t)term.count * sizeof(int));
    term.line = program->line;

    const int index = program->terms.count;
    PUSH(program->arena, program->terms, term);
    if (term.kind == TERM_SIZE || term.kind == TERM_INPUT)
        program_name(program, index, name);
    if (term.kind == TERM_INPUT)
        PUSH(program->arena, program->inputs, index);
    return index;
}

void program_output(Program *program, int term) {
    checked_term(program, term, false);
    PUSH(program->arena, program->outputs, (Effect){.term = term, .line = program->line});
}

void program_update(Program *program, int input, int term) {
    checked_term(program, term, false);
    const Term *target = checked_term(program, input, false);
    if (target->kind != TERM_INPUT)
        fail(BALUN_INVALID, "only an input can be updated");
    if (target->updated)
        fail(BALUN_INVALID, "the input '%s' is updated twice", target->name);
    program->terms.items[input].updated = true;
    PUSH(program->arena, program->updates, (Effect){term, input, program->line});
}
