/* The public functions that make and print programs. */
#include "api/handles.h"

#include <stdio.h>
#include <stdlib.h>

const Program *program_of(const balun_program *handle) {
    if (!handle)
        fail(BALUN_INVALID, "the program is null");
    if (handle->status)
        fail(handle->status, "%s", handle->message);
    return &handle->program;
}

typedef struct Creation {
    balun_program **result;
    const char *text;
    bool parses;
} Creation;

static void create(void *context) {
    const Creation *creation = context;
    if (!creation->result)
        fail(BALUN_INVALID, "the place for the program is null");
    balun_program *handle = *creation->result = calloc(1, sizeof *handle);
    if (!handle)
        fail(BALUN_NO_MEMORY, "out of memory");
    handle->program.arena = &handle->arena;
    if (creation->parses && !creation->text)
        fail(BALUN_INVALID, "the program's text is null");
    if (creation->parses)
        program_parse(&handle->program, creation->text);
}

static balun_status created(Creation creation) {
    const balun_status status = attempt(create, &creation);
    if (status && creation.result) {
        balun_program_free(*creation.result);
        *creation.result = NULL;
    }
    return status;
}

balun_status balun_program_create(balun_program **program) {
    return created((Creation){program});
}

balun_status balun_program_parse(const char *text, balun_program **program) {
    return created((Creation){program, text, true});
}

void balun_program_free(balun_program *program) {
    if (program)
        arena_release(&program->arena);
    free(program);
}

typedef struct Printing {
    balun_program *handle;
    const char **result;
} Printing;

static void print(void *context) {
    const Printing *printing = context;
    const Program *program = program_of(printing->handle);
    if (!printing->result)
        fail(BALUN_INVALID, "the place for the text is null");
    Text text = {.arena = arena_scratch(program->arena)};
    program_print(program, &text);
    *printing->result = text.chars;
}

balun_status balun_program_print(balun_program *program, const char **text) {
    return attempt(print, &(Printing){program, text});
}

int balun_program_input_count(const balun_program *program) {
    return program ? program->program.inputs.count : 0;
}

int balun_program_output_count(const balun_program *program) {
    return program ? program->program.outputs.count : 0;
}

typedef struct Edit {
    balun_program *handle;
    enum { ADD_TERM, ADD_OUTPUT, ADD_UPDATE } kind;
    Term term;
    balun_value input, value;
} Edit;

static void apply_edit(void *context) {
    Edit *edit = context;
    program_of(edit->handle);
    Program *program = &edit->handle->program;
    switch (edit->kind) {
    case ADD_TERM: edit->value = program_add(program, edit->term); break;
    case ADD_OUTPUT: program_output(program, edit->value); break;
    case ADD_UPDATE: program_update(program, edit->input, edit->value); break;
    }
}

static balun_status edited(Edit *edit) {
    const balun_status status = attempt(apply_edit, edit);
    if (status && edit->handle) {
        edit->handle->status = status;
        snprintf(edit->handle->message, MESSAGE_CAPACITY, "%s", balun_error_message());
    }
    return status;
}

static balun_value added(balun_program *program, Term term) {
    Edit edit = {program, ADD_TERM, term};
    return edited(&edit) ? BALUN_NO_VALUE : edit.value;
}

balun_value balun_none(balun_program *program) {
    return added(program, (Term){TERM_NONE});
}

balun_value balun_boolean(balun_program *program, bool value) {
    return added(program, (Term){TERM_BOOLEAN, .integer = value});
}

balun_value balun_integer(balun_program *program, int64_t value) {
    return added(program, (Term){TERM_INTEGER, .integer = value});
}

balun_value balun_real(balun_program *program, double value) {
    return added(program, (Term){TERM_REAL, .real = value});
}

balun_value balun_string(balun_program *program, const char *value) {
    return added(program, (Term){TERM_STRING, .word = value});
}

balun_value balun_list(balun_program *program, const balun_value *items, int count) {
    return added(program, (Term){TERM_LIST, .count = count, .parts = items});
}

balun_value balun_size(balun_program *program, const char *name) {
    return added(program, (Term){TERM_SIZE, name});
}

balun_value balun_arithmetic(balun_program *program, balun_value left, char sign,
                             balun_value right) {
    const int parts[] = {left, right};
    return added(program, (Term){TERM_ARITHMETIC, .integer = sign, .count = 2, .parts = parts});
}

balun_value balun_input(balun_program *program, const char *name, const char *dtype,
                        balun_value shape) {
    return added(program, (Term){TERM_INPUT, name, .word = dtype, .count = 1, .parts = &shape});
}

balun_value balun_call(balun_program *program, const char *name, const balun_value *arguments,
                       int count) {
    return added(program, (Term){TERM_CALL, .word = name, .count = count, .parts = arguments});
}

balun_value balun_keyword(balun_program *program, const char *name, balun_value value) {
    return added(program, (Term){TERM_KEYWORD, .word = name, .count = 1, .parts = &value});
}

balun_value balun_item(balun_program *program, balun_value results, int index) {
    return added(program, (Term){TERM_ITEM, .integer = index, .count = 1, .parts = &results});
}

balun_status balun_output(balun_program *program, balun_value tensor) {
    return edited(&(Edit){program, ADD_OUTPUT, .value = tensor});
}

balun_status balun_update(balun_program *program, balun_value input, balun_value tensor) {
    return edited(&(Edit){program, ADD_UPDATE, .input = input, .value = tensor});
}
