/* ldmatrix, mma.sync and wgmma, a warp at a time.
 *
 * The arithmetic is that of Khattak and Mikaitis's model of the H100: the products of one
 * instruction and the accumulator are aligned to the largest exponent among them, cut off two bits
 * below float32's last, and added; the sum is rounded towards zero. */
#include "machine.h"

#include "base/integers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS = 16, COLUMNS = 8, K_WORDS = 8, LONGEST_K = 16, WIDEST_N = 256 };
enum { MOST_IN_FLIGHT = 64, MOST_ACCUMULATORS = 4 };

static float from_bits(u32 bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static u32 bits_of(float value) {
    u32 bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Two to the power of its exponent. */
static double magnitude_of(float value) {
    const u32 exponent = bits_of(value) & 0x7f800000;
    return exponent || value == 0 ? from_bits(exponent) : 0x1p-126;
}

/* Sixteen rows of a, or eight columns of b. */
typedef struct Operand {
    double value[LONGEST_K][ROWS], magnitude[LONGEST_K][ROWS];
} Operand;

static void set_value(Operand *operand, int k, int line, u32 bits) {
    operand->value[k][line] = from_bits(bits);
    operand->magnitude[k][line] = magnitude_of(from_bits(bits));
}

static u32 widened_f16(u32 half) {
    const u32 sign = (half & 0x8000) << 16, rest = (half & 0x7fff) << 13;
    return sign |
           ((half & 0x7c00) == 0x7c00 ? rest | 0x7f800000 : bits_of(from_bits(rest) * 0x1p112f));
}

static void set_word(Operand *operand, OperandType type, int word, int line, u32 bits) {
    if (type == OPERAND_TF32) {
        set_value(operand, word, line, bits & 0xffffe000);
    } else if (type == OPERAND_F16) {
        set_value(operand, 2 * word, line, widened_f16(bits));
        set_value(operand, 2 * word + 1, line, widened_f16(bits >> 16));
    } else {
        set_value(operand, 2 * word, line, bits << 16);
        set_value(operand, 2 * word + 1, line, bits & 0xffff0000);
    }
}

static void set_a_fragment(Operand *a, OperandType type, int lane, const u32 *words) {
    for (int i = 0; i < 4; i++)
        set_word(a, type, lane % 4 + i / 2 * 4, lane / 4 + i % 2 * 8, words[i]);
}

static float towards_zero(double sum) {
    const float nearest = (float)sum;
    return fabs(sum) < 0x1p128 && fabsf(nearest) > fabs(sum) ? from_bits(bits_of(nearest) - 1)
                                                             : nearest;
}

/* The loops over rows are innermost so that they vectorise. */
static void multiply_column(OperandType type, const Operand *a, const Operand *b, int column,
                            float d[ROWS]) {
    const int depth = type == OPERAND_TF32 ? K_WORDS : 2 * K_WORDS;
    double plain[ROWS], largest[ROWS], scale[ROWS], cut[ROWS];
    for (int row = 0; row < ROWS; row++) {
        plain[row] = d[row];
        largest[row] = magnitude_of(d[row]);
    }
    for (int k = 0; k < depth; k++) {
        for (int row = 0; row < ROWS; row++) {
            const double magnitude = a->magnitude[k][row] * b->magnitude[k][column];
            plain[row] += a->value[k][row] * b->value[k][column];
            largest[row] = magnitude > largest[row] ? magnitude : largest[row];
        }
    }
    for (int row = 0; row < ROWS; row++) {
        scale[row] = largest[row] > 0 ? 0x1p25 / largest[row] : 1;
        cut[row] = trunc(d[row] * scale[row]);
    }
    for (int k = 0; k < depth; k++)
        for (int row = 0; row < ROWS; row++)
            cut[row] += trunc(a->value[k][row] * b->value[k][column] * scale[row]);
    for (int row = 0; row < ROWS; row++)
        d[row] = isfinite(plain[row]) ? towards_zero(cut[row] / scale[row]) : (float)plain[row];
}

/* d[lane] is that lane's fragment of the eight columns. */
static void multiply(OperandType type, const Operand *a, const Operand *b, float *const d[WARP]) {
    for (int column = 0; column < COLUMNS; column++) {
        float sums[ROWS];
        for (int row = 0; row < ROWS; row++)
            sums[row] = d[row % 8 * 4 + column / 2][row / 8 * 2 + column % 2];
        multiply_column(type, a, b, column, sums);
        for (int row = 0; row < ROWS; row++)
            d[row % 8 * 4 + column / 2][row / 8 * 2 + column % 2] = sums[row];
    }
}

typedef struct MatrixLoad {
    u32 *words;
    const u32 *row;
} MatrixLoad;

static void load_matrices(Warp *warp) {
    for (int lane = 0; lane < WARP; lane++) {
        for (int matrix = 0; matrix < 4; matrix++) {
            const MatrixLoad *source = warp->operands[8 * matrix + lane / 4];
            ((MatrixLoad *)warp->operands[lane])->words[matrix] = source->row[lane % 4];
        }
    }
}

static void load_matrices_transposed(Warp *warp) {
    for (int lane = 0; lane < WARP; lane++) {
        for (int matrix = 0; matrix < 4; matrix++) {
            u32 word = 0;
            for (int half = 0; half < 2; half++) {
                const MatrixLoad *source = warp->operands[8 * matrix + lane % 4 * 2 + half];
                word |= (source->row[lane / 8] >> lane / 4 % 2 * 16 & 0xffff) << 16 * half;
            }
            ((MatrixLoad *)warp->operands[lane])->words[matrix] = word;
        }
    }
}

void sim_load_matrices(u32 *words, const void *row, int transposed) {
    check_shared(row, 16, 16, "load_matrices");
    meet_warp("load_matrices", &(MatrixLoad){words, row},
              transposed ? load_matrices_transposed : load_matrices);
}

typedef struct Mma {
    OperandType type;
    float *d;
    const u32 *a;
    u32 b[2];
} Mma;

static void mma(Warp *warp) {
    static Operand a, b;
    float *d[WARP];
    const OperandType type = ((const Mma *)warp->operands[0])->type;
    for (int lane = 0; lane < WARP; lane++) {
        const Mma *own = warp->operands[lane];
        set_a_fragment(&a, type, lane, own->a);
        for (int i = 0; i < 2; i++)
            set_word(&b, type, lane % 4 + 4 * i, lane / 4, own->b[i]);
        d[lane] = own->d;
    }
    multiply(type, &a, &b, d);
}

void sim_mma(OperandType type, float *d, const u32 *a, u32 b0, u32 b1) {
    meet_warp("mma.sync", &(Mma){type, d, a, {b0, b1}}, mma);
}

/* A wgmma is computed when it is issued, but its sums are held back, and their registers poisoned,
 * until the wait that covers it. Its operands must be unchanged then. */
typedef struct HeldSums {
    float *registers[WARP];
    float sums[WARP][WIDEST_N / 2];
    int count, users;
} HeldSums;

/* An operand in shared memory. */
typedef struct Matrix {
    u64 descriptor;
    bool transposed;
} Matrix;

typedef struct InFlight {
    HeldSums *held;
    const u32 *a[WARP];
    Matrix b;
    uint64_t checksum;
    int group;
    Matrix shared_a; /* If `a` is null. */
} InFlight;

typedef struct WgmmaQueue {
    HeldSums held[MOST_ACCUMULATORS];
    InFlight in_flight[MOST_IN_FLIGHT];
    int count, committed;
    bool fenced;
} WgmmaQueue;

static WgmmaQueue *queue_of(Warp *warp) {
    if (!warp->wgmmas)
        warp->wgmmas = allocated(calloc(1, sizeof *warp->wgmmas));
    return warp->wgmmas;
}

bool has_wgmma_in_flight(const Warp *warp) {
    return warp->wgmmas && warp->wgmmas->count;
}

void forget_wgmmas(Warp *warp) {
    free(warp->wgmmas);
    warp->wgmmas = NULL;
}

static const void *fenced_group(const Block *block, int number, bool swizzled) {
    const int offset = 16 * (swizzled ? number ^ number / 8 % 8 : number) - SHARED_BASE;
    check_shared(block->shared + offset, 16, 16, "wgmma");
    if (memcmp(block->shared + offset, block->fenced + offset, 16) != 0)
        fault("wgmma reads shared memory that has changed since fence_for_async_readers");
    return block->shared + offset;
}

/* The 16 bytes of one k-half of column n, gathered in `copy` if they are not together. */
static const u32 *column_words(const Block *block, Matrix matrix, int n, int half, u32 copy[4]) {
    const u64 descriptor = matrix.descriptor, swizzle_128 = 1ULL << 62;
    const int start = (int)(descriptor & 0x3fff), leading = (int)(descriptor >> 16 & 0x3fff),
              stride = (int)(descriptor >> 32 & 0x3fff);
    const bool swizzled = descriptor & swizzle_128;
    if (descriptor & ~(0x3fff3fff3fffULL | swizzle_128) || (matrix.transposed && !swizzled))
        fault("the descriptor %#llx has overflowed, or asks for an unknown layout", descriptor);
    if (swizzled && start / 8 % 8)
        fault("a swizzled operand does not start in the first of eight lines");
    if (!matrix.transposed)
        return fenced_group(
            block, start + n / 8 * stride + (swizzled ? n % 8 * 8 + half : half * leading + n % 8),
            swizzled);
    for (int k = 0; k < 8; k++) {
        const char *group =
            fenced_group(block, start + n / 64 * leading + n / 8 % 8 + half * stride + k * 8, true);
        memcpy((char *)copy + 2 * (size_t)k, group + 2 * (size_t)(n % 8), 2);
    }
    return copy;
}

static uint64_t with_words(uint64_t checksum, const u32 *words) {
    for (int i = 0; i < 4; i++)
        checksum = (checksum ^ words[i]) * UINT64_C(0x100000001b3);
    return checksum;
}

/* A lane's fragment of A: its own registers, or else `copy`, filled from shared memory. */
static const u32 *a_words(const Warp *warp, const InFlight *wgmma, int lane, u32 copy[4]) {
    if (wgmma->a[lane])
        return wgmma->a[lane];
    const int row = warp->lanes[0]->index % WARPGROUP / 2 + lane / 4;
    for (int i = 0; i < 4; i++)
        copy[i] = column_words(warp->block, wgmma->shared_a, row + i % 2 * 8, i / 2,
                               (u32[4]){0})[lane % 4];
    return copy;
}

static uint64_t checksum_of_operands(const Warp *warp, const InFlight *wgmma) {
    uint64_t checksum = HASH_SEED;
    for (int lane = 0; lane < WARP; lane++)
        checksum = with_words(checksum, a_words(warp, wgmma, lane, (u32[4]){0}));
    for (int i = 0; i < 4 * wgmma->held->count; i++)
        checksum =
            with_words(checksum, column_words(warp->block, wgmma->b, i / 2, i % 2, (u32[4]){0}));
    return checksum;
}

typedef struct Wgmma {
    OperandType type;
    float *d;
    int count;
    const u32 *a;
    Matrix b;
    bool accumulate;
    Matrix shared_a;
} Wgmma;

static HeldSums *hold_sums(Warp *warp) {
    WgmmaQueue *queue = queue_of(warp);
    const Wgmma *first = warp->operands[0];
    HeldSums *unused = NULL;
    for (HeldSums *held = queue->held; held < queue->held + MOST_ACCUMULATORS; held++) {
        if (held->users && held->registers[0] == first->d && held->count == first->count)
            return held;
        unused = held->users ? unused : held;
    }
    if (!queue->fenced)
        fault("a wgmma has no wgmma_fence before it");
    if (!unused)
        fault("too many accumulators are in flight");
    unused->count = first->count;
    for (int lane = 0; lane < WARP; lane++) {
        float *registers = unused->registers[lane] = ((const Wgmma *)warp->operands[lane])->d;
        memcpy(unused->sums[lane], registers, (size_t)first->count * sizeof(float));
        memset(registers, POISON, (size_t)first->count * sizeof(float));
    }
    return unused;
}

static void issue_wgmma(Warp *warp) {
    static Operand a, b;
    WgmmaQueue *queue = queue_of(warp);
    const Wgmma *first = warp->operands[0];
    if (first->count % 4 || first->count > WIDEST_N / 2 || grid.threads % WARPGROUP)
        fault("there is no wgmma of %d columns in a block of %d", 2 * first->count, grid.threads);
    if (queue->count == MOST_IN_FLIGHT)
        fault("more than %d wgmmas are in flight", MOST_IN_FLIGHT);
    HeldSums *held = hold_sums(warp);
    InFlight *wgmma = &queue->in_flight[queue->count++];
    *wgmma =
        (InFlight){held, .b = first->b, .group = queue->committed, .shared_a = first->shared_a};
    held->users++;
    for (int lane = 0; lane < WARP; lane++) {
        const Wgmma *own = warp->operands[lane];
        if (own->b.descriptor != first->b.descriptor ||
            own->shared_a.descriptor != first->shared_a.descriptor ||
            own->accumulate != first->accumulate)
            fault("the lanes of a warp give a wgmma different descriptors or flags");
        wgmma->a[lane] = own->a;
        set_a_fragment(&a, first->type, lane, a_words(warp, wgmma, lane, (u32[4]){0}));
        if (!first->accumulate)
            memset(held->sums[lane], 0, sizeof held->sums[lane]);
    }
    wgmma->checksum = checksum_of_operands(warp, wgmma);

    for (int n = 0; n < 2 * first->count; n += COLUMNS) {
        for (int i = 0; i < 2 * COLUMNS; i++) {
            const u32 *words = column_words(warp->block, first->b, n + i / 2, i % 2, (u32[4]){0});
            for (int word = 0; word < 4; word++)
                set_word(&b, first->type, i % 2 * 4 + word, i / 2, words[word]);
        }
        float *d[WARP];
        for (int lane = 0; lane < WARP; lane++)
            d[lane] = &held->sums[lane][n / 2];
        multiply(first->type, &a, &b, d);
    }
}

void sim_wgmma(OperandType type, float *d, int count, const u32 *a, u64 b, int accumulate) {
    meet_warp("wgmma", &(Wgmma){type, d, count, a, {b}, accumulate}, issue_wgmma);
}

void sim_wgmma_from_shared(OperandType type, float *d, int count, u64 a, int a_transposed, u64 b,
                           int b_transposed) {
    meet_warp("wgmma", &(Wgmma){type, d, count, NULL, {b, b_transposed}, true, {a, a_transposed}},
              issue_wgmma);
}

static void fence(Warp *warp) {
    queue_of(warp)->fenced = true;
}

void sim_wgmma_fence(void) {
    meet_warp("wgmma_fence", NULL, fence);
}

static void commit(Warp *warp) {
    queue_of(warp)->committed++;
}

void sim_wgmma_commit(void) {
    meet_warp("wgmma_commit", NULL, commit);
}

static void release_sums(const HeldSums *held) {
    for (int lane = 0; lane < WARP; lane++) {
        for (int i = 0; i < held->count; i++) {
            if (bits_of(held->registers[lane][i]) != ~0U)
                fault("the accumulator of a wgmma in flight was written");
            held->registers[lane][i] = held->sums[lane][i];
        }
    }
}

static void retire_wgmmas(Warp *warp) {
    WgmmaQueue *queue = queue_of(warp);
    const int oldest_kept = queue->committed - *(const int *)warp->operands[0];
    int done = 0;
    for (; done < queue->count && queue->in_flight[done].group < oldest_kept; done++) {
        const InFlight *wgmma = &queue->in_flight[done];
        if (wgmma->checksum != checksum_of_operands(warp, wgmma))
            fault("an operand of a wgmma in flight was written");
        if (--wgmma->held->users == 0)
            release_sums(wgmma->held);
    }
    queue->count -= done;
    memmove(queue->in_flight, queue->in_flight + done, (size_t)queue->count * sizeof(InFlight));
    queue->fenced = false;
}

void sim_wgmma_wait(int pending) {
    if (running->index % WARP == 0)
        let_others_run(); /* They may overwrite an operand meanwhile. */
    meet_warp("wgmma_wait", &pending, retire_wgmmas);
}
