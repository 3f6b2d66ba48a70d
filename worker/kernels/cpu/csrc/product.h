// Matrix products: activations are staged in tiles, then each task takes one strip of weights
// through a block of rows and prefetches what comes next.
#pragma once

#include "decoded_tile.h"
#include "integer_tile.h"
#include "low_rank.h"
#include "norm.h"

enum {
    BLOCK_BYTES = 384 << 10,  // staged activations that stay in a core's second-level cache
    MIN_BLOCK_ROWS = 48,      // with fewer, a core waits for the weights
// How far ahead in each plane to prefetch, when memory sets the pace.
#ifdef USE_AVX512_BF16
    NEAR_BYTES = 1024,
#else
    NEAR_BYTES = 512,
#endif
};

typedef struct {
    Rows x, out;
    int64_t rows;
    const Linear *linear;
    Gate gate;
    ClampedGate clamp;
    // For float32 rows, and both optional: `update` is added to `x`, and then `x` is normed.
    const float *update;
    Norm norm;
    const Linear *following;  // whose weights to prefetch when there are no more of these
} Product;

// Rows that meet the same weights: all of a product's, or those of one expert.
typedef struct {
    const Product *product;
    char *staged;
    int64_t rows, outputs, chunks, strips, tile_bytes, tiles, blocks;
    int threads;
    int64_t first_strip;
    const int32_t *places;  // each row's place in the product's output, or null for its own
    Adapted adapted;
} Tiling;

static Tiling tile_rows(const Product *product, int64_t rows, int64_t outputs) {
    const Linear *linear = product->linear;
    Tiling t = {product,
                .rows = rows,
                .outputs = outputs,
                .chunks = ceil_div(linear->inputs, CHUNK),
                .strips = ceil_div(outputs, STRIP),
                .tiles = ceil_div(rows, TILE_ROWS)};
    t.tile_bytes = t.chunks * CHUNK * TILE_ROWS * size_of(staged_type(linear->type));
    if (rounds_inputs(linear)) {
        const Rounding rounding = rounding_for(linear);
        t.tile_bytes = rounded_tile_bytes(&rounding);
    }
    const int64_t cached_tiles = BLOCK_BYTES / MAX(t.tile_bytes, 1);
    t.blocks = ceil_div(t.tiles, MAX(cached_tiles, ceil_div(MIN_BLOCK_ROWS, TILE_ROWS)));
    return t;
}

// Rows are shared out evenly, as a thin tile is slow.
INLINE int64_t first_row(const Tiling *tiling, int64_t tile) {
    return tiling->rows * tile / tiling->tiles;
}

INLINE int64_t place_of(const Tiling *tiling, int64_t row) {
    return tiling->places ? tiling->places[row] : row;
}

INLINE void stage_row(Type type, char *to, Type from_type, const char *from, int64_t width) {
    for (int64_t chunk = 0; chunk < width; chunk += CHUNK, to += TILE_ROWS * CHUNK * size_of(type))
        EVERY(lane, CHUNK, 2 * LANES) {
            vec x[2];
            EACH(v, 2) {
                const int64_t i = chunk + lane + v * LANES;
                x[v] = i < width ? load_some(from_type, from + i * size_of(from_type), width - i)
                                 : splat(0);
                if (type == FLOAT32) store(to + 4 * (lane + v * LANES), x[v]);
            }
            if (type != FLOAT32) store_operands(to + 2 * lane, x[0], x[1]);
        }
}

static void stage(const Tiling *tiling, int64_t row, Type from_type, const char *from) {
    const Linear *linear = tiling->product->linear;
    const Type type = staged_type(linear->type);
    const int64_t tile = ((row + 1) * tiling->tiles - 1) / tiling->rows;
    const int within = row - first_row(tiling, tile);
    char *start = tiling->staged + tile * tiling->tile_bytes;
    char *to = start + within * CHUNK * size_of(type);
    if (rounds_inputs(linear))
        round_row(linear, start, within, from_type, from);
    else if (from_type == FLOAT32 && type == FLOAT32)
        stage_row(FLOAT32, to, FLOAT32, from, linear->inputs);
    else if (from_type == FLOAT32)
        stage_row(BFLOAT16, to, FLOAT32, from, linear->inputs);
    else
        stage_row(type, to, from_type, from, linear->inputs);
}

// Add the row's update to it, and return it as the weights are to meet it.
static const char *prepare_row(const Product *p, int64_t row) {
    const int64_t width = p->linear->inputs;
    char *from = row_at(p->x, row);
    const float *update = p->update ? p->update + row * width : NULL;
    if (p->norm.weight) {
        float *normed = scratch(FOR_TASK, width * 4);
        add_norm((float *)from, update, p->norm, width, normed);
        return (char *)normed;
    }
    for (int64_t i = 0; update && i < width; i++) ((float *)from)[i] += update[i];
    return from;
}

static void stage_rows(const void *job, Turn turn) {
    const Tiling *tiling = job;
    const Product *p = tiling->product;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK, inputs = p->linear->inputs;
    const int count = MIN(p->rows - first, ROWS_PER_TASK);
    const Adapted adapted = from_row(tiling->adapted, first);
    const Rows kept = room_for_inputs(&adapted, inputs);
    for (int row = 0; row < count; row++) {
        const char *from = prepare_row(p, place_of(tiling, first + row));
        stage(tiling, first + row, p->x.type, from);
        keep_input(&adapted, row, kept, p->x.type, from, inputs);
    }
    compute_latents(&adapted, count, kept);
}

INLINE vec activate(Gate gate, vec x) {
    if (gate == SILU) return x * sigmoid_of(x);
    if (gate == SIGMOID) return sigmoid_of(x);
    if (gate == RELU2) return max_of(splat(0), x) * max_of(splat(0), x);
    return x * sigmoid_of(1.5957691216f * fma_of(x * x, 0.044715f * x, x));
}

INLINE vec finished_sum(const Linear *linear, const float *sums, const float *changes, int64_t strip,
                        int column) {
    vec x = load(sums + column);
    if (linear->scale) x *= load(linear->scale + strip * STRIP + column);
    if (linear->bias) x += load(linear->bias + strip * STRIP + column);
    return changes ? x + load(changes + column) : x;
}

INLINE vec apply_gate(Gate kind, ClampedGate clamp, vec gate, vec up) {
    if (kind != CLAMPED) return activate(kind, gate) * up;
    const vec limit = splat(clamp.limit);
    gate = if_less(limit, gate, limit, gate);
    up = max_of(-limit, if_less(limit, up, limit, up));
    return gate * sigmoid_of(clamp.slope * gate) * (up + 1);
}

// Where the sums of one tile go.
typedef struct {
    char *rows[TILE_ROWS];
    int count, columns;
    uint32_t adapted;  // a bit for each row that has `changes`
    _Alignas(CACHE_LINE) float changes[TILE_ROWS][STRIP];
} Targets;

// A gated strip holds the gates of STRIP / 2 outputs, then the values that they multiply.
INLINE void write_fixed(const Product *p, Gate gate, Type type, int columns, const Targets *to,
                        float sums[][STRIP], int64_t strip) {
    const Linear linear = *p->linear;
    for (int r = 0, count = to->count; r < count; r++) {
        char *row = to->rows[r];
        const float *changes = to->adapted >> r & 1 ? to->changes[r] : NULL;
        for (int column = 0; column < columns; column += LANES) {
            vec x = finished_sum(&linear, sums[r], changes, strip, column);
            if (gate == RELU2)
                x = activate(gate, x);
            else if (gate)
                x = apply_gate(gate, p->clamp, x,
                               finished_sum(&linear, sums[r], changes, strip, column + STRIP / 2));
            store_some(type, row + column * size_of(type), x, columns - column);
        }
    }
}

// The usual cases get loops of their own, free of branches.
static void write_tile(const Product *p, const Targets *to, float sums[][STRIP], int64_t strip) {
    if (p->out.type == FLOAT32 && !p->gate && to->columns == STRIP)
        write_fixed(p, NO_GATE, FLOAT32, STRIP, to, sums, strip);
    else if (p->out.type == FLOAT32 && p->gate == SILU && to->columns == STRIP / 2)
        write_fixed(p, SILU, FLOAT32, STRIP / 2, to, sums, strip);
    else
        write_fixed(p, p->gate, p->out.type, to->columns, to, sums, strip);
}

// Have the first weights of this thread's next product on their way while the others finish.
static void prefetch_opening(const Linear *linear, int thread, int threads) {
    if (linear->pieces) linear = &linear->pieces->linear;
    const int64_t first = strip_count(linear) * thread / threads;
    const char *strip = linear->weight + first * strip_bytes(linear);
    prefetch_groups(linear, first);
    const int64_t plane = plane_bytes(linear);
    for (int at = 0; at < NEAR_BYTES / 2; at += CACHE_LINE)
        for (int i = 0; i < plane_count(linear->type); i++) prefetch(strip + i * plane + at);
}

// `upcoming` is the strip of the whole weight that this thread will take next, or -1.
static void multiply_block(const Tiling *tiling, int64_t block, int64_t strip, int64_t upcoming) {
    const Product *p = tiling->product;
    const Linear *linear = p->linear;
    const int64_t first = tiling->tiles * block / tiling->blocks;
    const int64_t end = tiling->tiles * (block + 1) / tiling->blocks, size = strip_bytes(linear);
    const int64_t offset = strip * STRIP / factors_of(p->gate) * size_of(p->out.type);
    Targets to;
    to.columns = MIN(STRIP, tiling->outputs - strip * STRIP) / factors_of(p->gate);
    const int64_t own_strip = strip;
    strip += tiling->first_strip;

    Tile tile = {.strip = linear->weight + strip * size, tiling->chunks, plane_bytes(linear)};
    tile.ahead = tile.strip + NEAR_BYTES;
    tile.step = CACHE_LINE;
    // With several tiles there is time to fetch the whole next strip, a part during each.
    const bool leisurely = end - first > 1 && upcoming >= 0;
    const char *next = linear->weight + MAX(upcoming, 0) * size;

    const bool is_rounded = rounds_inputs(linear);
    const bool is_decoding = linear->coding.code && !is_rounded && tiling->rows <= DECODING_ROWS;
    const bool is_copied = linear->coding.code && !is_rounded && !is_decoding;
    const Rounding rounding = rounding_for(linear);
    CodedStrip coded = {0};
    if (linear->coding.code) coded = open_strip(linear, strip);
    if (upcoming >= 0) prefetch_groups(linear, upcoming);
    if (is_copied) decode_strip(&coded, &tile);

    _Alignas(CACHE_LINE) float sums[TILE_ROWS][STRIP];
    claim_matrix_unit();
    for (int64_t index = first; index < end; index++) {
        const int64_t row = first_row(tiling, index);
        to.count = first_row(tiling, index + 1) - row;
        for (int r = 0; r < to.count; r++) {
            to.rows[r] = row_at(p->out, place_of(tiling, row + r)) + offset;
            for (int at = 0; at < to.columns * size_of(p->out.type); at += CACHE_LINE)
                __builtin_prefetch(to.rows[r] + at, 1);
        }
        to.adapted = adapted_rows(&tiling->adapted, row, to.count);
        prefetch_changes(&tiling->adapted, row, to.adapted, own_strip);
        tile.x = tiling->staged + index * tiling->tile_bytes;
        if (leisurely && !is_copied) {
            tile.ahead = next + size * (index - first) / (end - first);
            tile.step = ceil_div(CACHE_LINE, end - first);
        }
        if (is_rounded)
            multiply_integer_tile(to.count, &coded, &rounding, &tile, sums);
        else if (is_decoding)
            multiply_while_decoding(to.count, &coded, &tile, sums);
        else
            multiply_tile(linear->type, to.count, &tile, sums);
        if (to.adapted) compute_changes(&tiling->adapted, row, to.adapted, own_strip, to.changes);
        write_tile(p, &to, sums, strip);
    }
    release_matrix_unit();
}

static void multiply_strip(const void *job, Turn turn) {
    const Tiling *t = job;
    const Linear *following = t->product->following;
    multiply_block(t, turn.task / t->strips, turn.task % t->strips,
                   turn.next < 0 ? -1 : turn.next % t->strips);
    if (turn.next < 0 && following) prefetch_opening(following, turn.thread, t->threads);
}

static void multiply(int threads, Product product) {
    if (!product.rows) return;
    Tiling t = tile_rows(&product, product.rows, product.linear->outputs);
    t.threads = threads;
    t.places = order_by_slot(product.linear, product.rows);
    t.adapted = find_changes(product.linear, product.rows, NULL, t.places);
    t.staged = scratch(FOR_STAGING, t.tiles * t.tile_bytes);
    run_tasks(threads, ceil_div(product.rows, ROWS_PER_TASK), stage_rows, &t);
    run_tasks(threads, t.blocks * t.strips, multiply_strip, &t);
}
