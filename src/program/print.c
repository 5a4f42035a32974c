/* Writes the text form that parse.c reads. */
#include "program/program.h"

typedef struct Printer {
    const Program *program;
    Text *text;
    const char **names; /* By term, for those whose statement has been written. */
} Printer;

static void print_definition(const Printer *printer, const Term *term);

/* `tight` asks for brackets round whatever would not bind as one primary. */
static void print_term(const Printer *printer, int index, bool tight) {
    const Term *term = &printer->program->terms.items[index];
    if (printer->names[index]) {
        text_add(printer->text, "%s", printer->names[index]);
        return;
    }
    const bool bracketed = tight && term->kind == TERM_ARITHMETIC;
    text_add(printer->text, "%s", bracketed ? "(" : "");
    print_definition(printer, term);
    text_add(printer->text, "%s", bracketed ? ")" : "");
}

static void print_parts(const Printer *printer, const Term *term, char opening, char closing) {
    text_add(printer->text, "%c", opening);
    for (int i = 0; i < term->count; i++) {
        text_add(printer->text, "%s", i ? ", " : "");
        print_term(printer, term->parts[i], false);
    }
    text_add(printer->text, "%c", closing);
}

static void print_input(const Printer *printer, const Term *input) {
    const int shape = input->parts[0];
    const bool bracketed =
        !printer->names[shape] && printer->program->terms.items[shape].kind == TERM_LIST;
    text_add(printer->text, "input %s: %s%s", input->name, input->word, bracketed ? "" : " ");
    print_term(printer, shape, false);
}

static void print_definition(const Printer *printer, const Term *term) {
    Text *text = printer->text;
    switch (term->kind) {
    case TERM_NONE: text_add(text, "none"); break;
    case TERM_BOOLEAN: text_add(text, "%s", term->integer ? "true" : "false"); break;
    case TERM_INTEGER: text_add(text, "%lld", (long long)term->integer); break;
    case TERM_REAL: real_print(term->real, text); break;
    case TERM_STRING: text_add(text, "\"%s\"", term->word); break;
    case TERM_LIST: print_parts(printer, term, '[', ']'); break;
    case TERM_KEYWORD:
        text_add(text, "%s=", term->word);
        print_term(printer, term->parts[0], false);
        break;
    case TERM_ARITHMETIC:
        print_term(printer, term->parts[0], true);
        text_add(text, " %c ", (char)term->integer);
        print_term(printer, term->parts[1], true);
        break;
    case TERM_ITEM:
        print_term(printer, term->parts[0], true);
        text_add(text, ".%lld", (long long)term->integer);
        break;
    case TERM_SIZE: text_add(text, "size %s", term->name); break;
    case TERM_INPUT: print_input(printer, term); break;
    case TERM_CALL:
        text_add(text, "%s", term->word);
        print_parts(printer, term, '(', ')');
        break;
    }
}

static const char *unused_name(const Program *program, Arena *arena, int term) {
    const char *name = formatted(arena, "t%d", term);
    for (int suffix = 1; program_find(program, name) >= 0; suffix++)
        name = formatted(arena, "t%d_%d", term, suffix);
    return name;
}

void program_print(const Program *program, Text *text) {
    const Printer printer = {program, text,
                             NEW_ARRAY(text->arena, const char *, program->terms.count)};
    text_add(text, "balun %d\n", PROGRAM_FORMAT);
    for (int index = 0; index < program->terms.count; index++) {
        const Term *term = &program->terms.items[index];
        if (!term->name && term->kind != TERM_CALL)
            continue;
        const char *name = term->name ? term->name : unused_name(program, text->arena, index);
        if (term->kind != TERM_SIZE && term->kind != TERM_INPUT)
            text_add(text, "%s = ", name);
        print_definition(&printer, term);
        text_add(text, "\n");
        printer.names[index] = name;
    }
    for (int i = 0; i < program->updates.count; i++) {
        text_add(text, "update %s = ", printer.names[program->updates.items[i].input]);
        print_term(&printer, program->updates.items[i].term, false);
        text_add(text, "\n");
    }
    for (int i = 0; i < program->outputs.count; i++) {
        text_add(text, "output ");
        print_term(&printer, program->outputs.items[i].term, false);
        text_add(text, "\n");
    }
}
