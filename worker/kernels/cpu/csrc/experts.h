// All experts' products as one job, and the sum of each token's results.
//
// A pair is one slot of one token. Pairs are staged expert by expert, so that each expert's weights
// are read once, and no thread waits between one expert and the next.
#pragma once

#include "product.h"

typedef struct {
    int32_t expert, index;
} ExpertBlock;

typedef struct {
    const ExpertChoice *choice;
    int64_t sharing;       // how many pairs read each row of the input
    const float *factors;  // of each pair's input, which is then float32; or null
    Product product;
    Tiling *tilings;  // one for each expert
    ExpertBlock *blocks;
    int32_t *order;  // the pairs, by expert
    int64_t block_count;
    Adapted adapted;  // in that order
} Grouping;

static void group_pairs(Grouping *g, const ExpertStack *stack) {
    const int64_t pairs = g->product.rows, count = stack->count;
    g->tilings = scratch(FOR_GROUPS, count * (sizeof(Tiling) + 4) + pairs * (sizeof *g->blocks + 4));
    g->blocks = (ExpertBlock *)(g->tilings + count);
    g->order = (int32_t *)(g->blocks + pairs);
    int32_t *cursors = memset(g->order + pairs, 0, 4 * count);
    for (int64_t pair = 0; pair < pairs; pair++) cursors[g->choice->experts[pair]]++;

    int64_t staged_bytes = 0;
    for (int64_t expert = 0, start = 0; expert < count; expert++) {
        if (!cursors[expert]) continue;
        Tiling *t = &g->tilings[expert];
        *t = tile_rows(&g->product, cursors[expert], stack->outputs);
        t->first_strip = expert * t->strips;
        t->places = g->order + start;
        cursors[expert] = start;
        start += t->rows;
        staged_bytes += t->tiles * t->tile_bytes;
        for (int64_t i = 0; i < t->blocks; i++) g->blocks[g->block_count++] = (ExpertBlock){expert, i};
    }
    for (int64_t pair = 0; pair < pairs; pair++) g->order[cursors[g->choice->experts[pair]]++] = pair;

    char *staged = scratch(FOR_STAGING, staged_bytes);
    g->adapted = find_changes(&stack->linear, pairs, g->choice, g->order);
    for (const ExpertBlock *block = g->blocks; block < g->blocks + g->block_count; block++) {
        if (block->index) continue;
        Tiling *t = &g->tilings[block->expert];
        t->staged = staged;
        t->adapted = from_row(g->adapted, t->places - g->order);
        staged += t->tiles * t->tile_bytes;
    }
}

static void stage_pairs(const void *job, Turn turn) {
    const Grouping *g = job;
    const Product *p = &g->product;
    const int64_t width = p->linear->inputs, first = (int64_t)turn.task * ROWS_PER_TASK;
    const int count = MIN(p->rows - first, ROWS_PER_TASK);
    const Adapted adapted = from_row(g->adapted, first);
    const Rows kept = room_for_inputs(&adapted, width);
    for (int64_t at = first; at < first + count; at++) {
        const int32_t pair = g->order[at];
        const Tiling *tiling = &g->tilings[g->choice->experts[pair]];
        const char *from = row_at(p->x, pair / g->sharing);
        if (g->factors) {
            float *weighed = scratch(FOR_TASK, 4 * width), factor = g->factors[pair];
            for (int64_t i = 0; i < width; i++) weighed[i] = ((const float *)from)[i] * factor;
            from = (char *)weighed;
        }
        stage(tiling, g->order + at - tiling->places, p->x.type, from);
        keep_input(&adapted, at - first, kept, p->x.type, from, width);
    }
    compute_latents(&adapted, count, kept);
}

static void multiply_expert_strip(const void *job, Turn turn) {
    const Grouping *g = job;
    const int64_t strips = g->tilings[g->blocks[0].expert].strips;
    const ExpertBlock block = g->blocks[turn.task / strips];
    const int64_t upcoming =
        turn.next < 0 ? -1 : g->blocks[turn.next / strips].expert * strips + turn.next % strips;
    multiply_block(&g->tilings[block.expert], block.index, turn.task % strips, upcoming);
}

// `out` has a row for each pair. `x` has `rows`: one for each pair, or one for each token.
static void multiply_grouped(int threads, const ExpertStack *stack, const ExpertChoice *choice,
                             Rows x, int64_t rows, const float *factors, Rows out) {
    const int64_t pairs = choice->tokens * choice->slots;
    if (!pairs) return;
    Grouping g = {choice, pairs / rows, factors,
                  .product = {x, out, pairs, &stack->linear, stack->gate, stack->clamp}};
    group_pairs(&g, stack);
    run_tasks(threads, ceil_div(pairs, ROWS_PER_TASK), stage_pairs, &g);
    run_tasks(threads, g.block_count * ceil_div(stack->outputs, STRIP), multiply_expert_strip, &g);
}

typedef struct {
    const ExpertChoice *choice;
    const float *x;
    int64_t width;
    float *out;
} Mixing;

static void mix_token(const void *job, Turn turn) {
    const Mixing *m = job;
    const int64_t slots = m->choice->slots, width = m->width, token = turn.task;
    const float *x = m->x + token * slots * width, *weights = m->choice->weights + token * slots;
    for (int64_t i = 0; i < width; i += LANES) {
        vec sum = splat(0);
        for (int64_t slot = 0; slot < slots; slot++)
            sum = fma_of(load_some(FLOAT32, x + slot * width + i, width - i), splat(weights[slot]),
                         sum);
        store_some(FLOAT32, m->out + token * width + i, sum, width - i);
    }
}

// Each token's rows of `x` are weighed and added in the order of its slots.
static void mix(int threads, const ExpertChoice *choice, const float *x, int64_t width, float *out) {
    run_tasks(threads, choice->tokens, mix_token, &(Mixing){choice, x, width, out});
}
