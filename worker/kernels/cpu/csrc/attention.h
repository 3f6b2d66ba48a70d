// Paged attention with a running softmax.
//
// A row (one head of one token) takes in tiles of KEY_TILE keys at absolute positions, left to
// right. A key that it may not see gets the weight 0, which changes no sum. So its result is the
// same in prefill and in decode, in any team and with any block size.
#pragma once

#include <float.h>

#include "key_tile.h"
#include "queries.h"

typedef struct {
    const Cache *cache;
    const AttentionSpec *spec;
    Teams teams;
    Rows queries, out;
} Attending;

// What the rows of one task have taken in so far. Strides are `width`, but for `scores`.
typedef struct {
    int heads, first_head;
    int64_t width;
    float *tile, *queries, *sums, *scores, *peaks, *rescale;
    vec *totals;  // each lane has its part of the softmax's denominator
} State;

static void adjust_scores(const AttentionSpec *spec, const Query *query, int head, int tile,
                          float *scores) {
    if (spec->softcap)
        for (int i = 0; i < KEY_TILE; i += LANES)
            store(scores + i, capped(load(scores + i), spec->softcap));
    if (spec->relative_bias) {
        const float *middle = spec->relative_bias + head * (2 * spec->reach + 1) + spec->reach;
        for (int i = 0; i < KEY_TILE; i++)
            scores[i] += middle[MAX(-spec->reach, MIN(tile + i - query->position, spec->reach))];
    }
    if (sees_all(query, tile)) return;
    const vec from = splat(query->from - tile), to = splat(query->to - tile);
    const vec hidden = splat(-INFINITY);
    for (int i = 0; i < KEY_TILE; i += LANES) {
        vec key = lane_numbers() + (float)i;
        store(scores + i, if_less(key, from, hidden, if_less(key, to, load(scores + i), hidden)));
    }
}

// Turn the scores of `count` rows into weights. Three short loops let the rows overlap in time.
INLINE void weigh(int per_word, const State *s, int64_t first, int64_t count) {
    float *peaks = s->peaks + first, *rescale = s->rescale;
    for (int64_t row = 0; row < count; row++) {
        vec peak = splat(peaks[row]);
        EVERY(i, KEY_TILE, LANES) peak = max_of(load(s->scores + row * KEY_TILE + i), peak);
        float raised = largest_lane(peak);
        rescale[row] = peaks[row] - raised;
        peaks[row] = raised;
    }
    for (int64_t row = 0; row < count; row += LANES)
        store(rescale + row, exp_of(load(rescale + row)));
    for (int64_t row = 0; row < count; row++) {
        vec total = s->totals[first + row] * rescale[row], peak = splat(peaks[row]);
        float *scores = s->scores + row * KEY_TILE;
        EVERY(i, KEY_TILE, 2 * LANES) {
            vec weights[2];
            EACH(v, 2) {
                const vec x = load(scores + i + v * LANES) - peak;
                total += weights[v] = per_word == 2 ? rough_exp_of(x) : exp_of(x);
                if (per_word == 1) store(scores + i + v * LANES, weights[v]);
            }
            if (per_word == 2) store_operands(scores + i / 2, weights[0], weights[1]);
        }
        s->totals[first + row] = total;
    }
}

static void take_in(const Attending *a, const State *s, const Visit *v, const Span *upcoming) {
    const int64_t first = v->first * s->heads, count = (v->last - v->first) * s->heads;
    const int per_word = terms_per_word(a->cache);
    Lookahead ahead = look_ahead(a->cache, upcoming);
    read_span(a->cache, true, &v->span, s->tile, KEY_TILE, &ahead);
    multiply_small(a->cache, count,
                   (SmallProduct){s->scores, NULL, s->queries + first * s->width, s->tile, KEY_TILE,
                                  s->width, ceil_div(a->cache->head_dim, per_word), &ahead});
    const bool is_plain = !a->spec->softcap && !a->spec->relative_bias;
    for (int q = v->first; q < v->last; q++) {
        if (is_plain && sees_all(&v->team[q], v->tile)) continue;
        float *scores = s->scores + (q - v->first) * s->heads * KEY_TILE;
        for (int head = 0; head < s->heads; head++, scores += KEY_TILE)
            adjust_scores(a->spec, &v->team[q], s->first_head + head, v->tile, scores);
    }
    if (per_word == 2)
        weigh(2, s, first, count);
    else
        weigh(1, s, first, count);

    // Slots outside the span may hold NaN, which even a weight of 0 would let in.
    const int skipped = (v->span.from - v->tile) / per_word;
    const int words = ceil_div(v->span.to - v->tile, per_word) - skipped;
    read_span(a->cache, false, &v->span, s->tile, s->width, &ahead);
    multiply_small(a->cache, count,
                   (SmallProduct){s->sums + first * s->width, s->rescale, s->scores + skipped,
                                  s->tile + skipped * s->width, s->width, KEY_TILE, words, &ahead});
    while (ahead.done < ahead.lines) fetch_line(&ahead, &ahead.done);
}

static State begin_rows(const Attending *a, const Visit *v) {
    const AttentionSpec *spec = a->spec;
    const int64_t dim = a->cache->head_dim;
    State s = {.width = round_up(dim, 2 * LANES)};
    for (int head = 0; head < spec->heads; head++) {
        s.first_head += spec->kv_head_of[head] < v->span.head;
        s.heads += spec->kv_head_of[head] == v->span.head;
    }
    const int64_t rows = v->size * s.heads, room = round_up(rows, LANES);
    s.tile =
        scratch(FOR_TASK, 4 * (KEY_TILE * s.width + room * (2 * s.width + KEY_TILE + LANES + 2)));
    s.queries = s.tile + KEY_TILE * s.width;
    s.sums = s.queries + room * s.width;
    s.scores = s.sums + room * s.width;
    s.peaks = s.scores + room * KEY_TILE;
    s.rescale = s.peaks + room;
    s.totals = (vec *)(s.rescale + room);
    memset(s.sums, 0, 4 * rows * s.width);
    for (int64_t row = 0; row < rows; row++) {
        const int head = s.first_head + row % s.heads;
        const Type type = a->queries.type;
        const char *query =
            row_at(a->queries, v->team[row / s.heads].row) + head * dim * size_of(type);
        for (int64_t d = 0; d < dim; d += LANES)
            store_terms(terms_per_word(a->cache), s.queries + row * s.width, d,
                        load_some(type, query + d * size_of(type), dim - d) * spec->scale);
        bool sink = spec->sinks && spec->sinks[head] > -FLT_MAX;
        s.peaks[row] = sink ? spec->sinks[head] : -FLT_MAX;
        s.totals[row] = (vec){sink};
    }
    return s;
}

static void finish_rows(const Attending *a, const State *s, const Visit *v) {
    const int64_t dim = a->spec->latent ? a->spec->latent : a->cache->head_dim;
    const Type type = a->out.type;
    for (int64_t row = 0; row < v->size * s->heads; row++) {
        const int head = s->first_head + row % s->heads;
        char *to = row_at(a->out, v->team[row / s->heads].out_row) + head * dim * size_of(type);
        float total = sum_of_lanes(s->totals[row]), share = total == 0 ? 0 : 1 / total;
        for (int64_t d = 0; d < dim; d += LANES)
            store_some(type, to + d * size_of(type), load(s->sums + row * s->width + d) * share,
                       dim - d);
    }
}

static void attend_team(const void *job, Turn turn) {
    const Attending *a = job;
    Visit visit = first_visit(a->cache, &a->teams, turn.task);
    const State state = begin_rows(a, &visit);
    while (visit.span.to) {
        Visit next = visit;
        advance(a->cache, &next);
        Span upcoming = next.span;
        if (!upcoming.to && turn.next >= 0)
            upcoming = first_visit(a->cache, &a->teams, turn.next).span;
        take_in(a, &state, &visit, &upcoming);
        visit = next;
    }
    finish_rows(a, &state, &visit);
}

// Row i of `out` is for token `rows[i]`, or without `rows` for token i.
static void attend(int threads, const Cache *cache, const AttentionSpec *spec, const Batch *batch,
                   Rows queries, const int32_t *rows, int64_t count, Rows out) {
    if (!spec->heads || !cache->heads) return;
    Attending a = {cache, spec, form_teams(threads, cache, spec, batch, rows, count), queries, out};
    run_tasks(threads, a.teams.count * cache->heads, attend_team, &a);
}
