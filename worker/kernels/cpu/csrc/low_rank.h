// What adapters add to a product. ../../low_rank/ describes the operands.
//
// A row's latents are computed while it is staged, and turned into outputs strip by strip. Each sum
// takes its even and its odd terms in order, whichever rows it is computed beside.
#pragma once

#include "weights.h"

enum { THIN = 16, THIN_VECTORS = THIN / LANES };  // the columns of a panel, and of a group
enum { THIN_ROWS = MIN(4, ACCUMULATORS / (2 * THIN_VECTORS)) };
enum { THIN_AHEAD = 2048 };  // bytes to prefetch by

// Of some rows of one product. `changes` is null if none of them has an adapter there.
typedef struct {
    const LowRank **changes;
    float *latents;
    int64_t stride;
    Type type;
} Adapted;

// A few rows that meet the same [depth][THIN] weights. In bfloat16, pairs of terms share a word.
typedef struct {
    const float *x[THIN_ROWS];
    float *out[THIN_ROWS];
    int count;
} ThinRows;

INLINE void multiply_thin_fixed(Type type, int rows, const ThinRows *own, int64_t from, int64_t to,
                                const char *weights, int64_t depth) {
    vec sums[THIN_ROWS][2][THIN_VECTORS];
    const float *x[THIN_ROWS];
    EACH(r, rows) {
        x[r] = own->x[r] + from;
        EACH(v, THIN_VECTORS) sums[r][0][v] = sums[r][1][v] = splat(0);
    }
    for (int64_t k = 0; k < depth; k += 2, weights += 2 * THIN * size_of(type))
        EACH(half, 2) {
            vec w[THIN_VECTORS];
            if (!half || type == FLOAT32) prefetch(weights + THIN_AHEAD + half * CACHE_LINE);
            if (half && rows > 2) __asm__("" : "+r"(weights));  // as in `add_pair`
            EACH(v, THIN_VECTORS) {
                if (type == BFLOAT16) {
                    const uvec both = (uvec)load(weights + 4 * v * LANES);
                    w[v] = (vec)(half ? both & 0xffff0000 : both << 16);
                } else {
                    w[v] = load_as(type, weights + (half * THIN + v * LANES) * size_of(type));
                }
            }
            EACH(r, rows) {
                const vec input = splat_word(x[r] + k + half);
                EACH(v, THIN_VECTORS)
                    sums[r][half][v] = add_products(1, sums[r][half][v], input, w[v]);
            }
        }
    EACH(r, rows)
        EACH(v, THIN_VECTORS) store(own->out[r] + to + v * LANES, sums[r][0][v] + sums[r][1][v]);
}

INLINE void multiply_thin_typed(Type type, const ThinRows *own, int64_t from, int64_t to,
                                const char *weights, int64_t depth) {
    EACH(less, THIN_ROWS)
        if (own->count == less + 1) multiply_thin_fixed(type, less + 1, own, from, to, weights, depth);
}

// out[to : to + THIN] = x[from : from + depth] times panel number `panel` of `weights`
static void multiply_thin(Type type, const ThinRows *own, int64_t from, int64_t to,
                          const char *weights, int64_t panel, int64_t depth) {
    weights += panel * depth * THIN * size_of(type);
    switch (type) {
        case FLOAT32: multiply_thin_typed(FLOAT32, own, from, to, weights, depth); break;
        case BFLOAT16: multiply_thin_typed(BFLOAT16, own, from, to, weights, depth); break;
        default: multiply_thin_typed(FLOAT16, own, from, to, weights, depth); break;
    }
}

// Take the next few rows that have one adapter off a list of up to 32. Null once it is empty.
INLINE const LowRank *take_rows(const LowRank *const *changes, uint32_t *left, Rows x, Rows out,
                                ThinRows *own) {
    if (!*left) return NULL;
    const LowRank *change = changes[__builtin_ctz(*left)];
    own->count = 0;
    for (uint32_t rest = *left; rest && own->count < THIN_ROWS; rest &= rest - 1) {
        const int row = __builtin_ctz(rest);
        if (changes[row] != change) continue;
        own->x[own->count] = (const float *)row_at(x, row);
        own->out[own->count++] = (float *)row_at(out, row);
        *left ^= 1u << row;
    }
    return change;
}

// A bit for each of up to 32 rows.
INLINE uint32_t adapted_rows(const Adapted *a, int64_t first, int count) {
    uint32_t rows = 0;
    for (int row = 0; a->changes && row < count; row++)
        rows |= (uint32_t)(a->changes[first + row] != NULL) << row;
    return rows;
}

// A product has a row for each of a step's tokens, or else for each that is scored. Scored
// rows ascend, so where the counts are equal, so are the rows.
INLINE const int32_t *slots_of(const Linear *linear, int64_t rows) {
    const Adapters *all = linear->adapters;
    if (!all || !all->token_slots) return NULL;
    return rows == all->tokens ? all->token_slots : rows == all->scored ? all->scored_slots : NULL;
}

INLINE const LowRank *change_of(const Linear *linear, int32_t slot, int32_t expert) {
    const Adapters *all = linear->adapters;
    if (slot < 0 || slot >= all->slots) return NULL;
    const LowRank *entries = all->table[linear->site * all->slots + slot];
    return entries && entries[expert].window ? entries + expert : NULL;
}

// The rows by slot, so that those which share an adapter share tiles. Null if none has one.
static const int32_t *order_by_slot(const Linear *linear, int64_t rows) {
    const int32_t *slots = slots_of(linear, rows);
    if (!slots) return NULL;
    const int64_t kinds = linear->adapters->slots + 1;
    int32_t *order = scratch(FOR_SLOTS, 4 * (rows + kinds + 1));
    int32_t *cursors = memset(order + rows, 0, 4 * (kinds + 1));
    for (int64_t row = 0; row < rows; row++) cursors[1 + (uint32_t)(slots[row] + 1) % kinds]++;
    for (int64_t kind = 1; kind < kinds; kind++) cursors[kind] += cursors[kind - 1];
    for (int64_t row = 0; row < rows; row++) order[cursors[(uint32_t)(slots[row] + 1) % kinds]++] = row;
    return order;
}

// Row i is token `order[i]`, or with a choice that pair of it.
static Adapted find_changes(const Linear *linear, int64_t rows, const ExpertChoice *choice,
                            const int32_t *order) {
    const int32_t *slots = slots_of(linear, choice ? choice->tokens : rows);
    if (!slots) return (Adapted){0};
    const LowRank **changes = scratch(FOR_CHANGES, rows * sizeof *changes);
    int64_t widest = 0;
    for (int64_t row = 0; row < rows; row++) {
        changes[row] = choice ? change_of(linear, slots[order[row] / choice->slots],
                                          choice->experts[order[row]])
                              : change_of(linear, slots[order[row]], 0);
        if (changes[row]) widest = MAX(widest, changes[row]->latents);
    }
    if (!widest) return (Adapted){0};
    return (Adapted){changes, scratch(FOR_LATENTS, 4 * rows * widest), widest, linear->adapters->type};
}

INLINE Adapted from_row(Adapted a, int64_t row) {
    if (a.changes) a.changes += row, a.latents += row * a.stride;
    return a;
}

// Room for one task's inputs, as float32 rows of an even width.
INLINE Rows room_for_inputs(const Adapted *a, int64_t inputs) {
    const int64_t width = round_up(inputs, 2);
    return float_rows(a->changes ? scratch(FOR_THIN, 4 * ROWS_PER_TASK * width) : NULL, width);
}

INLINE void keep_input(const Adapted *a, int row, Rows kept, Type type, const char *from,
                       int64_t inputs) {
    if (!a->changes || !a->changes[row]) return;
    float *to = (float *)row_at(kept, row);
    convert(FLOAT32, to, type, from, inputs);
    if (inputs % 2) to[inputs] = 0;
}

static void compute_latents(const Adapted *a, int count, Rows kept) {
    uint32_t left = adapted_rows(a, 0, count);
    const Rows latents = float_rows(a->latents, a->stride);
    ThinRows own;
    for (const LowRank *change; (change = take_rows(a->changes, &left, kept, latents, &own));)
        for (int64_t at = 0; at < change->latents; at += THIN)
            multiply_thin(a->type, &own, 0, at, change->down, at / THIN, kept.stride / 4);
}

// Each adapter's part of a strip is too short for the processor to see it coming.
INLINE void prefetch_changes(const Adapted *a, int64_t first, uint32_t rows, int64_t strip) {
    for (const LowRank *last = NULL; rows; rows &= rows - 1) {
        const LowRank *change = a->changes[first + __builtin_ctz(rows)];
        const int64_t size = change->window * STRIP * size_of(a->type);
        for (int64_t at = 0; change != last && at < size; at += CACHE_LINE)
            prefetch(change->up + strip * size + at);
        last = change;
    }
}

// What these rows' adapters add to one strip of outputs. Other rows of `out` are left alone.
static void compute_changes(const Adapted *a, int64_t first, uint32_t rows, int64_t strip,
                            float out[][STRIP]) {
    const Rows latents = float_rows(a->latents + first * a->stride, a->stride);
    ThinRows own;
    for (const LowRank *change;
         (change = take_rows(a->changes + first, &rows, latents, float_rows(*out, STRIP), &own));)
        EACH(i, STRIP / THIN) {
            const int64_t group = strip * (STRIP / THIN) + i;
            multiply_thin(a->type, &own, change->starts[group], i * THIN, change->up, group,
                          change->window);
        }
}

// The rows of a table have been looked up. A token's latents are one row of each panel of `down`.
static void adapt_looked_up_row(const void *job, Turn turn) {
    const WeightRows *w = job;
    const Linear *table = w->linear;
    const LowRank *change = change_of(table, table->adapters->token_slots[turn.task], 0);
    if (!change) return;
    const Type type = table->adapters->type;
    const int64_t id = w->ids[turn.task], pair_bytes = 2 * THIN * size_of(type);
    const float one_hot[] = {id % 2 == 0, id % 2 == 1};
    float *latents = scratch(FOR_THIN, 4 * (change->latents + THIN));
    float *sums = latents + change->latents, *row = (float *)row_at(w->rows, turn.task);
    for (int64_t at = 0; at < change->latents; at += THIN) {
        const int64_t pair = at / THIN * ceil_div(table->outputs, 2) + id / 2;
        multiply_thin(type, &(ThinRows){{one_hot}, {latents}, 1}, 0, at,
                      change->down + pair * pair_bytes, 0, 2);
    }
    for (int64_t at = 0; at < table->inputs; at += THIN) {
        multiply_thin(type, &(ThinRows){{latents}, {sums}, 1}, change->starts[at / THIN], 0,
                      change->up, at / THIN, change->window);
        for (int64_t i = 0; i < MIN(THIN, table->inputs - at); i++) row[at + i] += sums[i];
    }
}

static void adapt_looked_up(int threads, const Linear *table, const int64_t *ids, int64_t count,
                            float *out) {
    if (slots_of(table, count) && count == table->adapters->tokens)
        run_tasks(threads, count, adapt_looked_up_row,
                  &(WeightRows){table, float_rows(out, table->inputs), .ids = ids});
}
