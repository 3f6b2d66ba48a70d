// Reading and writing recurrent states, which lie scattered over the pool's blocks.
//
// A task copies its piece of a state out, works on it in the first-level cache, and copies it back
// after each token that has a slot. So the state that it read may be one of those that it writes.
#pragma once

#include "vector.h"

static bool table_is_valid(const StatePlace *place, int64_t count, const Batch *batch,
                           int64_t table) {
    const int64_t block = place->planes * place->floats;
    for (int64_t i = place->offset / block; i * block < place->offset + count; i++)
        if (table < 0 || table + i >= batch->table_entries ||
            (uint32_t)batch->block_ids[table + i] >= place->blocks)
            return false;
    return true;
}

// `count` is how many floats the operation has in a state. Every token must be some sequence's.
static bool states_are_valid(const StatePlace *place, int64_t count, const Batch *batch,
                             int64_t tokens) {
    if (batch->query_starts[0] || batch->query_starts[batch->sequences] != tokens) return false;
    for (int64_t s = 0; s < batch->sequences; s++) {
        const int64_t start = batch->query_starts[s], end = batch->query_starts[s + 1];
        if (end < start || end > tokens) return false;
        if (start < end && batch->positions[start] &&
            !table_is_valid(place, count, batch, batch->table_starts[s]))
            return false;
    }
    for (int64_t token = 0; token < tokens; token++)
        if (batch->slots[token] >= 0 && !table_is_valid(place, count, batch, batch->slots[token]))
            return false;
    return true;
}

// The address of a state's float `at`. `*count` is cut to the floats that lie together there.
INLINE float *find_floats(const StatePlace *place, const int32_t *table, int64_t at,
                          int64_t *count) {
    const int64_t page = (place->offset + at) / place->floats;
    const int64_t within = (place->offset + at) % place->floats;
    *count = MIN(*count, place->floats - within);
    const int64_t plane = page % place->planes, block = table[page / place->planes];
    return place->pool + (plane * place->blocks + block) * place->floats + within;
}

// A sequence that starts at position 0 has a state of zeros.
static void read_state(const StatePlace *place, const Batch *batch, int64_t sequence, int64_t at,
                       int64_t count, float *to) {
    if (!batch->positions[batch->query_starts[sequence]]) {
        memset(to, 0, 4 * count);
        return;
    }
    const int32_t *table = batch->block_ids + batch->table_starts[sequence];
    for (int64_t done = 0, run; (run = count - done); done += run) {
        const float *from = find_floats(place, table, at + done, &run);
        memcpy(to + done, from, 4 * run);
    }
}

static void write_state(const StatePlace *place, const Batch *batch, int64_t token, int64_t at,
                        int64_t count, const float *from) {
    if (batch->slots[token] < 0) return;
    for (int64_t done = 0, run; (run = count - done); done += run) {
        float *to = find_floats(place, batch->block_ids + batch->slots[token], at + done, &run);
        memcpy(to, from + done, 4 * run);
    }
}
