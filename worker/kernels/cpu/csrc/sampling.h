// The row-wise arithmetic of sampling, as engine/sampling/ops.py defines it, with no sorting.
#pragma once

#include "vector.h"

enum {
    BUCKETS = 1024,
    BUCKETS_PER_UNIT =
        32,             // of score; the last bucket lies so far below the best that it has no mass
    MASS_BLOCK = 1024,  // scores whose masses can be summed in 32-bit lanes
    HALF_BITS = 20,
};

typedef struct {
    const float *scores;
    int64_t count;
} Scores;

// A token's mass is floor(2^40 * e^(score - best)): an integer, so sums are exact in any order.
typedef struct {
    ivec high, low;
} Masses;

// Beyond the end of the row, scores are banned.
INLINE vec scores_at(Scores row, int64_t i) {
    if (i + LANES <= row.count) return load(row.scores + i);
    vec some = load_some(FLOAT32, row.scores + i, row.count - i);
    return if_less(lane_numbers(), splat(row.count - i), some, splat(-INFINITY));
}

INLINE Masses masses_of(vec scores, float best) {
    vec scaled = exp_of(scores - best) * (float)(1 << HALF_BITS);
    ivec high = __builtin_convertvector(scaled, ivec);
    vec rest = (scaled - __builtin_convertvector(high, vec)) * (float)(1 << HALF_BITS);
    return (Masses){high, __builtin_convertvector(rest, ivec)};
}

INLINE int64_t mass_in_lane(Masses m, int lane) {
    return ((int64_t)m.high[lane] << HALF_BITS) + m.low[lane];
}

// NaN if there is one.
static float best_score(Scores row) {
    vec best = splat(-INFINITY);
    ivec unordered = {0};
    for (int64_t i = 0; i < row.count; i += LANES) {
        vec x = scores_at(row, i);
        best = max_of(x, best);
        unordered |= x != x;
    }
    return lanes_where(unordered) ? NAN : largest_lane(best);
}

static int64_t first_with_score(Scores row, float score) {
    for (int64_t i = 0; i < row.count; i += LANES) {
        vec x = scores_at(row, i);
        unsigned found = lanes_where((x == score) | (x != x));
        if (found) return i + __builtin_ctz(found);
    }
    return 0;
}

typedef struct {
    float score;
    int64_t weight;
} Candidate;

// The lowest score such that it and all below it weigh more than `allowance`, by quickselect.
static float select_among(Candidate *items, int64_t count, int64_t allowance) {
    for (uint64_t random = count;;) {
        random = random * 6364136223846793005u + 1;
        const float pivot = items[(random >> 33) % count].score;
        int64_t below = 0, level = 0, kept = 0;
        for (int64_t i = 0; i < count; i++) {
            below += items[i].score < pivot ? items[i].weight : 0;
            level += items[i].score == pivot ? items[i].weight : 0;
        }
        const bool go_down = below > allowance;
        if (!go_down && below + level > allowance) return pivot;
        if (!go_down) allowance -= below + level;
        for (int64_t i = 0; i < count; i++) {
            items[kept] = items[i];
            kept += go_down ? items[i].score < pivot : items[i].score > pivot;
        }
        if (!(count = kept)) return pivot;
    }
}

INLINE ivec buckets_of(vec scores, float best) {
    vec depth = (best - scores) * (float)BUCKETS_PER_UNIT, last = splat(BUCKETS - 1);
    return __builtin_convertvector(if_less(depth, last, depth, last), ivec);
}

// The lowest score that top-p (`by_mass`) or top-k keeps. A histogram finds the bucket that it is
// in, and only that bucket's tokens are then compared.
INLINE float lowest_kept(Scores row, float best, bool by_mass, double amount) {
    int64_t histogram[BUCKETS] = {0}, total = 0;
    for (int64_t start = 0; start < row.count; start += MASS_BLOCK) {
        // Vectors first and single tokens after, as picking lanes out of a register is slow.
        int32_t buckets[MASS_BLOCK], high[MASS_BLOCK], low[MASS_BLOCK], count = 0;
        for (int64_t i = start; i < MIN(row.count, start + MASS_BLOCK); i += LANES) {
            vec x = scores_at(row, i);
            ivec found = buckets_of(x, best);
            if (!lanes_where(found < BUCKETS - 1)) continue;
            Masses masses = masses_of(x, best);
            store(buckets + count, (vec)found);
            store(high + count, (vec)masses.high);
            store(low + count, (vec)masses.low);
            count += LANES;
        }
        for (int i = 0; i < count; i++)
            histogram[buckets[i]] += by_mass ? ((int64_t)high[i] << HALF_BITS) + low[i] : 1;
    }
    for (int bucket = 0; bucket < BUCKETS - 1; bucket++) total += histogram[bucket];
    if (!by_mass) {
        histogram[BUCKETS - 1] = round_up(row.count, LANES) - total;
        total = round_up(row.count, LANES);
    }
    int64_t allowance =
        by_mass ? MIN((int64_t)((1 - amount) * total), total - 1) : total - (int64_t)amount;
    int bucket = BUCKETS - 1;
    for (; histogram[bucket] <= allowance; bucket--) allowance -= histogram[bucket];

    Candidate *items = scratch(FOR_TASK, (row.count + LANES) * sizeof(Candidate)), *end = items;
    for (int64_t i = 0; i < row.count; i += LANES) {
        vec x = scores_at(row, i);
        unsigned found = lanes_where(buckets_of(x, best) == bucket);
        if (!found) continue;
        Masses masses = masses_of(x, best);
        for (; found; found &= found - 1) {
            int lane = __builtin_ctz(found);
            *end++ = (Candidate){x[lane], by_mass ? mass_in_lane(masses, lane) : 1};
        }
    }
    return select_among(items, end - items, allowance);
}

static void ban_below(float *scores, int64_t count, float floor) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load_some(FLOAT32, scores + i, count - i);
        store_some(FLOAT32, scores + i, if_less(x, splat(floor), splat(-INFINITY), x), count - i);
    }
}

static void warp(float *scores, int64_t count, Filter filter) {
    const float temperature = filter.temperature;
    if (temperature != 1)
        for (int64_t i = 0; i < count; i++) scores[i] /= temperature;
    const bool top_k = filter.top_k > 0 && filter.top_k < count;
    if (!top_k && filter.top_p >= 1 && filter.min_p <= 0) return;
    const Scores row = {scores, count};
    const float best = best_score(row);
    if (!isfinite(best)) return;  // nothing can be drawn from this row
    if (top_k) ban_below(scores, count, lowest_kept(row, best, false, filter.top_k));
    if (filter.top_p < 1) ban_below(scores, count, lowest_kept(row, best, true, filter.top_p));
    if (filter.min_p > 0) ban_below(scores, count, best + (float)log(filter.min_p));
}

static int64_t draw(Scores row, double uniform) {
    const float best = best_score(row);
    if (!isfinite(best)) return first_with_score(row, best);
    const int64_t blocks = ceil_div(row.count, MASS_BLOCK);
    int64_t *before = scratch(FOR_TASK, (blocks + 1) * sizeof(int64_t));
    before[0] = 0;
    for (int64_t block = 0; block < blocks; block++) {
        Masses sums = {{0}, {0}};
        for (int64_t i = block * MASS_BLOCK; i < MIN(row.count, (block + 1) * MASS_BLOCK);
             i += LANES) {
            Masses masses = masses_of(scores_at(row, i), best);
            sums.high += masses.high;
            sums.low += masses.low;
        }
        before[block + 1] = before[block];
        for (int lane = 0; lane < LANES; lane++) before[block + 1] += mass_in_lane(sums, lane);
    }
    const double total = before[blocks];
    int64_t block = 0;
    while (block < blocks - 1 && before[block + 1] / total <= uniform) block++;
    for (int64_t i = block * MASS_BLOCK, running = before[block]; i < row.count; i += LANES) {
        Masses masses = masses_of(scores_at(row, i), best);
        for (int lane = 0; lane < MIN(LANES, row.count - i); lane++)
            if ((running += mass_in_lane(masses, lane)) / total > uniform) return i + lane;
    }
    return first_with_score(row, best);
}

typedef struct {
    float *scores;
    int64_t width;
    const Filter *filters;
    const double *uniforms;  // without these, the best token is picked
    int64_t *tokens;
} Sampling;

static void warp_row(const void *job, Turn turn) {
    const Sampling *s = job;
    warp(s->scores + turn.task * s->width, s->width, s->filters[turn.task]);
}

static void pick_token(const void *job, Turn turn) {
    const Sampling *s = job;
    const Scores row = {s->scores + turn.task * s->width, s->width};
    s->tokens[turn.task] =
        s->uniforms ? draw(row, s->uniforms[turn.task]) : first_with_score(row, best_score(row));
}

typedef struct {
    float *scores;
    int64_t width;
    const int64_t *rows;
    const uint32_t *masks;
    int64_t words;  // in each mask
} Masking;

static void mask_row(const void *job, Turn turn) {
    const Masking *m = job;
    float *scores = m->scores + m->rows[turn.task] * m->width;
    const uint32_t *mask = m->masks + turn.task * m->words;
    for (int64_t first = 0; first < m->width; first += 32) {
        const uint32_t word = mask[first / 32];
        const int64_t count = MIN(32, m->width - first);
        if (word == 0)
            for (int64_t i = 0; i < count; i++) scores[first + i] = -INFINITY;
        else
            for (uint32_t banned = ~word; banned; banned &= banned - 1)
                if (__builtin_ctz(banned) < count) scores[first + __builtin_ctz(banned)] = -INFINITY;
    }
}
