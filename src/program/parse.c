/* The text form, by recursive descent. One statement a line; # starts a comment.
 *
 *     program    = "balun" VERSION, then statements
 *     statement  = "size" NAME | "input" NAME ":" DTYPE expression | NAME "=" expression
 *                | "output" expression | "update" NAME "=" expression
 *     expression = product {("+" | "-") product}
 *     product    = primary {("*" | "/" | "%") primary}
 *     primary    = atom {"." INDEX}
 *     atom       = NUMBER | STRING | NAME | "(" expression ")" | "[" expressions "]"
 *                | OPERATOR "(" arguments ")"
 *     argument   = [NAME "="] expression */
#include "program/program.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef struct Parser {
    Program *program;
    const char *at;
    int nesting;
    LIST(int) pending; /* The parts of the lists and calls that are still open. */
} Parser;

typedef struct Word {
    char chars[MAX_NAME_LENGTH + 1];
} Word;

static char peek(Parser *parser) {
    parser->at += strspn(parser->at, " \t\r");
    if (*parser->at == '#')
        parser->at += strcspn(parser->at, "\n");
    return *parser->at;
}

static bool at_line_end(Parser *parser) {
    return !peek(parser) || *parser->at == '\n';
}

static _Noreturn void expected(Parser *parser, const char *what) {
    if (at_line_end(parser))
        fail(BALUN_INVALID, "expected %s before the end of the line", what);
    const size_t rest = strcspn(parser->at, "\r\n");
    fail(BALUN_INVALID, "expected %s at '%.*s'", what, rest < 24 ? (int)rest : 24, parser->at);
}

static bool take(Parser *parser, char mark) {
    const bool found = peek(parser) == mark;
    parser->at += found;
    return found;
}

static void expect(Parser *parser, char mark) {
    if (!take(parser, mark))
        expected(parser, (char[]){'\'', mark, '\'', '\0'});
}

static Word parse_word(Parser *parser, const char *what) {
    peek(parser);
    const size_t length = name_length(parser->at);
    if (!length)
        expected(parser, what);
    if (length > MAX_NAME_LENGTH)
        fail(BALUN_INVALID, "a name may have at most %d characters", MAX_NAME_LENGTH);
    Word word;
    memcpy(word.chars, parser->at, length);
    word.chars[length] = '\0';
    parser->at += length;
    return word;
}

static int64_t parse_integer(Parser *parser) {
    peek(parser);
    if (!strspn(parser->at + (*parser->at == '-'), "0123456789"))
        expected(parser, "an integer");
    char *end;
    errno = 0;
    const int64_t value = strtoll(parser->at, &end, 10);
    if (errno)
        expected(parser, "an integer that fits in 64 bits");
    parser->at = end;
    return value;
}

static Term parse_number(Parser *parser) {
    const char *digits = parser->at + (*parser->at == '-');
    const char after = digits[strspn(digits, "0123456789")];
    if (after != '.' && after != 'e' && after != 'E' && strncmp(digits, "inf", 3) != 0)
        return (Term){TERM_INTEGER, .integer = parse_integer(parser)};
    char *end;
    const double value = real_parse(parser->at, &end);
    if (end == parser->at)
        expected(parser, "a number");
    parser->at = end;
    return (Term){TERM_REAL, .real = value};
}

static int named_term(Parser *parser, const char *name) {
    const int term = program_find(parser->program, name);
    if (term < 0)
        fail(BALUN_INVALID, "'%s' has not been defined", name);
    return term;
}

static int parse_expression(Parser *parser);

static int parse_argument(Parser *parser) {
    peek(parser);
    const char *after = parser->at + name_length(parser->at);
    if (after[strspn(after, " \t")] != '=')
        return parse_expression(parser);
    const Word keyword = parse_word(parser, "a keyword");
    expect(parser, '=');
    const int value = parse_expression(parser);
    return program_add(parser->program,
                       (Term){TERM_KEYWORD, .word = keyword.chars, .count = 1, .parts = &value});
}

/* Adds `term`, a list or a call, with the parts up to the closing mark. */
static int parse_parts(Parser *parser, Term term, char closing) {
    const int first = parser->pending.count;
    while (!take(parser, closing)) {
        if (parser->pending.count > first && !take(parser, ','))
            expected(parser, closing == ']' ? "',' or ']'" : "',' or ')'");
        PUSH(parser->program->arena, parser->pending, parse_argument(parser));
    }
    term.count = parser->pending.count - first;
    term.parts = term.count ? parser->pending.items + first : NULL;
    parser->pending.count = first;
    return program_add(parser->program, term);
}

static int parse_atom(Parser *parser) {
    if (take(parser, '['))
        return parse_parts(parser, (Term){TERM_LIST}, ']');
    if (take(parser, '(')) {
        const int inner = parse_expression(parser);
        expect(parser, ')');
        return inner;
    }
    if (take(parser, '"')) {
        const Word string = parse_word(parser, "a string of letters, digits and underscores");
        expect(parser, '"');
        return program_add(parser->program, (Term){TERM_STRING, .word = string.chars});
    }
    if (*parser->at == '-' || (*parser->at >= '0' && *parser->at <= '9'))
        return program_add(parser->program, parse_number(parser));
    const Word word = parse_word(parser, "a value");
    if (take(parser, '('))
        return parse_parts(parser, (Term){TERM_CALL, .word = word.chars}, ')');
    const Term *literal = literal_named(word.chars);
    return literal ? program_add(parser->program, *literal) : named_term(parser, word.chars);
}

static int parse_primary(Parser *parser) {
    int term = parse_atom(parser);
    while (take(parser, '.'))
        term = program_add(parser->program, (Term){TERM_ITEM, .integer = parse_integer(parser),
                                                   .count = 1, .parts = &term});
    return term;
}

static int parse_chain(Parser *parser, const char *signs, int (*parse_operand)(Parser *)) {
    int left = parse_operand(parser);
    while (peek(parser) && strchr(signs, *parser->at)) {
        const char sign = *parser->at++;
        const int parts[] = {left, parse_operand(parser)};
        left = program_add(parser->program,
                           (Term){TERM_ARITHMETIC, .integer = sign, .count = 2, .parts = parts});
    }
    return left;
}

static int parse_product(Parser *parser) {
    return parse_chain(parser, "*/%", parse_primary);
}

static int parse_expression(Parser *parser) {
    if (++parser->nesting > MAX_NESTING)
        fail(BALUN_INVALID, "an expression is more than %d deep", MAX_NESTING);
    const int term = parse_chain(parser, "+-", parse_product);
    parser->nesting--;
    return term;
}

static void parse_statement(Parser *parser) {
    Program *program = parser->program;
    const Word first = parse_word(parser, "a statement");
    if (take(parser, '=')) {
        program_name(program, parse_expression(parser), first.chars);
    } else if (!strcmp(first.chars, "size")) {
        const Word name = parse_word(parser, "the size's name");
        program_add(program, (Term){TERM_SIZE, name.chars});
    } else if (!strcmp(first.chars, "input")) {
        const Word name = parse_word(parser, "the input's name");
        expect(parser, ':');
        const Word dtype = parse_word(parser, "an element type, such as f32");
        const int shape = parse_expression(parser);
        program_add(program, (Term){TERM_INPUT, name.chars, .word = dtype.chars, .count = 1,
                                    .parts = &shape});
    } else if (!strcmp(first.chars, "output")) {
        program_output(program, parse_expression(parser));
    } else if (!strcmp(first.chars, "update")) {
        const Word name = parse_word(parser, "an input's name");
        const int input = named_term(parser, name.chars);
        expect(parser, '=');
        program_update(program, input, parse_expression(parser));
    } else {
        expected(parser, "'='");
    }
}

static void parse_header(Parser *parser) {
    if (strncmp(parser->at, "balun ", strlen("balun ")) != 0)
        expected(parser, "the format's name and version, 'balun 1',");
    parser->at += strlen("balun ");
    const int64_t version = parse_integer(parser);
    if (version != PROGRAM_FORMAT)
        fail(BALUN_INVALID, "the program is in format %lld, and this Balun reads format %d",
             (long long)version, PROGRAM_FORMAT);
}

/* Whether there is another statement. */
static bool skip_blank_lines(Parser *parser) {
    while (take(parser, '\n'))
        parser->program->line++;
    return *parser->at;
}

static void parse_lines(void *context) {
    Parser *parser = context;
    skip_blank_lines(parser);
    parse_header(parser);
    while (at_line_end(parser)) {
        if (!skip_blank_lines(parser))
            return;
        parse_statement(parser);
    }
    expected(parser, "the end of the line");
}

void program_parse(Program *program, const char *text) {
    program->line = 1;
    const balun_status status = attempt(parse_lines, &(Parser){program, text});
    if (status)
        fail(status, "line %d: %s", program->line, balun_error_message());
    program->line = 0;
}
