// Which query tokens attend together, and which keys they visit in which order.
//
// Tokens whose contexts open with the same block form a team: the tokens of one prompt, and those
// of sequences with a shared prefix. A team reads a tile of keys once for all who share that tile.
#pragma once

#include <stdlib.h>

#include "cache.h"

enum { MAX_TEAM_ROWS = 96, TASKS_PER_THREAD = 3 };

typedef struct {
    const int32_t *table;
    int32_t opening_block;
    int32_t row, out_row, position;
    int32_t from, to;  // the keys that it sees
} Query;

typedef struct {
    Query *queries;
    int32_t *starts;  // team t is queries[starts[t]] up to queries[starts[t + 1]]
    int count;
} Teams;

// Queries `first` up to `last` read `span`, in the tile that starts at position `tile`.
typedef struct {
    const Query *team;
    int size, context_end;
    int tile, first, last;
    Span span;
} Visit;

static int compare_queries(const void *left, const void *right) {
    const Query *a = left, *b = right;
    if (a->opening_block != b->opening_block) return a->opening_block < b->opening_block ? -1 : 1;
    return (a->row > b->row) - (a->row < b->row);
}

static int first_key(const AttentionSpec *spec, int position) {
    if (!spec->causal || !spec->window) return 0;
    return MAX(position - (spec->chunked ? position % spec->window : spec->window - 1), 0);
}

static bool tables_are_valid(const Cache *cache, const AttentionSpec *spec, const Batch *batch,
                             int64_t tokens) {
    for (int64_t s = 0; s < batch->sequences; s++) {
        int64_t start = batch->query_starts[s], end = batch->query_starts[s + 1];
        if (start < 0 || end < start || end > tokens) return false;
        if (start == end || batch->context_lens[s] <= 0) continue;
        int64_t first = first_key(spec, batch->positions[start]) / cache->block_size;
        int64_t last = (batch->context_lens[s] - 1) / cache->block_size;
        for (int64_t i = batch->table_starts[s] + first; i <= batch->table_starts[s] + last; i++)
            if (i < 0 || i >= batch->table_entries ||
                (uint32_t)batch->block_ids[i] >= cache->blocks)
                return false;
    }
    return true;
}

// A padding token sees no keys.
static Query describe_query(const Cache *cache, const AttentionSpec *spec, const Batch *batch,
                            int64_t sequence, int row, int out_row) {
    Query q = {
        .opening_block = -1, .row = row, .out_row = out_row, .position = batch->positions[row]};
    if (sequence == batch->sequences) return q;
    int context = batch->context_lens[sequence];
    int opening = first_key(spec, batch->positions[batch->query_starts[sequence]]);
    if (opening >= context) return q;
    q.table = batch->block_ids + batch->table_starts[sequence];
    q.opening_block = q.table[opening / cache->block_size];
    q.from = MAX(opening, first_key(spec, q.position));
    const bool looks_ahead = batch->last_keys && (spec->window || !batch->only_windows);
    const int last = looks_ahead ? batch->last_keys[row] : q.position;
    q.to = spec->causal ? MIN(context, last + 1) : context;
    return q;
}

// Team up the `count` tokens in `rows`, or without `rows` the first `count`.
static Teams form_teams(int threads, const Cache *cache, const AttentionSpec *spec,
                        const Batch *batch, const int32_t *rows, int64_t count) {
    Teams teams = {.queries = scratch(FOR_QUERIES, (count + 1) * (sizeof(Query) + 4))};
    teams.starts = (int32_t *)(teams.queries + count);
    for (int64_t i = 0, sequence = 0; i < count; i++) {
        int row = rows ? rows[i] : i;
        if (row < batch->query_starts[sequence]) sequence = 0;
        while (sequence < batch->sequences && row >= batch->query_starts[sequence + 1]) sequence++;
        teams.queries[i] = describe_query(cache, spec, batch, sequence, row, i);
    }
    qsort(teams.queries, count, sizeof(Query), compare_queries);

    int64_t limit = MAX_TEAM_ROWS / ceil_div(spec->heads, cache->heads);
    if (threads > 1) limit = MIN(limit, ceil_div(count * cache->heads, TASKS_PER_THREAD * threads));
    for (int64_t start = 0, end = 0; start < count; start = end) {
        while (end < count &&
               teams.queries[end].opening_block == teams.queries[start].opening_block)
            end++;
        int64_t pieces = ceil_div(end - start, MAX(limit, 1));
        for (int64_t piece = 0; piece < pieces; piece++)
            teams.starts[teams.count++] = start + (end - start) * piece / pieces;
    }
    teams.starts[teams.count] = count;
    return teams;
}

INLINE bool sees_any(const Query *q, int tile) {
    return MAX(q->from, tile) < MIN(q->to, tile + KEY_TILE);
}
INLINE bool sees_all(const Query *q, int tile) {
    return q->from <= tile && q->to >= tile + KEY_TILE;
}

static bool share_tile(const Cache *cache, const Query *a, const Query *b, int tile) {
    if (a->table == b->table) return sees_any(b, tile);
    if (!sees_all(a, tile) || !sees_all(b, tile)) return false;
    int shift = __builtin_ctzll(cache->block_size);
    for (int i = tile >> shift; i <= (tile + KEY_TILE - 1) >> shift; i++)
        if (a->table[i] != b->table[i]) return false;
    return true;
}

// Move on, left to right. After the last visit the span is empty.
static void advance(const Cache *cache, Visit *v) {
    do {
        if (v->last == v->size) v->tile += KEY_TILE, v->last = 0;
        if (v->tile >= v->context_end) {
            v->span.from = v->span.to = 0;
            return;
        }
        v->first = v->last++;
    } while (!sees_any(&v->team[v->first], v->tile));
    const Query *leader = &v->team[v->first];
    int from = leader->from, to = leader->to;
    for (; v->last < v->size && share_tile(cache, leader, &v->team[v->last], v->tile); v->last++) {
        from = MIN(from, v->team[v->last].from);
        to = MAX(to, v->team[v->last].to);
    }
    v->span = (Span){leader->table, v->span.head, MAX(from, v->tile), MIN(to, v->tile + KEY_TILE)};
}

// A task is one KV head of one team.
static Visit first_visit(const Cache *cache, const Teams *teams, int task) {
    const int32_t *bounds = teams->starts + task / cache->heads;
    Visit v = {teams->queries + bounds[0], bounds[1] - bounds[0], .tile = INT32_MAX,
               .span.head = task % cache->heads};
    for (int i = 0; i < v.size; i++) {
        v.tile = MIN(v.tile, v.team[i].from & -KEY_TILE);
        v.context_end = MAX(v.context_end, v.team[i].to);
    }
    advance(cache, &v);
    return v;
}
