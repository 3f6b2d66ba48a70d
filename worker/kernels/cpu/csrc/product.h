// Matrix products: activations are staged in tiles, then each task takes one strip of weights
// through a block of rows and prefetches what comes next.
#pragma once

#include "norm.h"
#include "tile.h"

enum {
    BLOCK_BYTES = 384 << 10,  // staged activations that stay in a core's second-level cache
    MIN_BLOCK_ROWS = 48,      // with fewer, a core waits for the weights
    NEAR_BYTES = 512,         // how far ahead in each plane to prefetch, when memory sets the pace
};

typedef struct {
    Rows x, out;
    int64_t rows;
    const Linear *linear;
    Gate gate;
    // For float32 rows, and both optional: `update` is added to `x`, and then `x` is normed.
    const float *update;
    Norm norm;
    const Linear *following;  // whose weights to prefetch when there are no more of these
} Product;

typedef struct {
    const Product *product;
    char *staged;
    int64_t chunks, strips, tile_bytes, tiles, blocks;
    int threads;
} Tiling;

// Rows are shared out evenly, as a thin tile is slow.
INLINE int64_t first_row(const Tiling *tiling, int64_t tile) {
    return tiling->product->rows * tile / tiling->tiles;
}

INLINE void stage_row(Type type, char *to, Type from_type, const char *from, int64_t width) {
    for (int64_t chunk = 0; chunk < width; chunk += CHUNK, to += TILE_ROWS * CHUNK * size_of(type))
        EVERY(lane, CHUNK, LANES) {
            const int64_t i = chunk + lane;
            vec x = i < width ? load_some(from_type, from + i * size_of(from_type), width - i)
                              : splat(0);
            store_as(type, to + lane * size_of(type), x);
        }
}

static void stage_rows(const void *job, Turn turn) {
    const Tiling *tiling = job;
    const Product *p = tiling->product;
    const int64_t width = p->linear->inputs, first = (int64_t)turn.task * ROWS_PER_TASK;
    const Type type = staged_type(p->linear->type);
    for (int64_t row = first; row < MIN(p->rows, first + ROWS_PER_TASK); row++) {
        char *from = row_at(p->x, row);
        const float *update = p->update ? p->update + row * width : NULL;
        if (p->norm.weight) {
            float *normed = scratch(FOR_TASK, width * 4);
            add_norm((float *)from, update, p->norm, width, normed);
            from = (char *)normed;
        } else if (update) {
            for (int64_t i = 0; i < width; i++) ((float *)from)[i] += update[i];
        }
        const int64_t tile = ((row + 1) * tiling->tiles - 1) / p->rows;
        char *to = tiling->staged + tile * tiling->tile_bytes +
                   (row - first_row(tiling, tile)) * CHUNK * size_of(type);
        if (p->x.type == FLOAT32 && type == FLOAT32)
            stage_row(FLOAT32, to, FLOAT32, from, width);
        else if (p->x.type == FLOAT32)
            stage_row(BFLOAT16, to, FLOAT32, from, width);
        else
            stage_row(type, to, p->x.type, from, width);
    }
}

INLINE vec activate(Gate gate, vec x) {
    if (gate == SILU) return x * sigmoid_of(x);
    return x * sigmoid_of(1.5957691216f * fma_of(x * x, 0.044715f * x, x));
}

INLINE vec finished_sum(const Linear *linear, const float *sums, int64_t strip, int column) {
    vec x = load(sums + column);
    if (linear->scale) x *= load(linear->scale + strip * STRIP + column);
    if (linear->bias) x += load(linear->bias + strip * STRIP + column);
    return x;
}

// A gated strip holds the gates of STRIP / 2 outputs, then the values that they multiply.
INLINE void write_fixed(const Linear *linear, Gate gate, Rows out, int columns, float sums[][STRIP],
                        int rows, int64_t strip) {
    for (int r = 0; r < rows; r++)
        for (int column = 0; column < columns; column += LANES) {
            vec x = finished_sum(linear, sums[r], strip, column);
            if (gate)
                x = activate(gate, x) * finished_sum(linear, sums[r], strip, column + STRIP / 2);
            store_some(out.type, row_at(out, r) + column * size_of(out.type), x, columns - column);
        }
}

// The usual cases get loops of their own, free of branches.
static void write_tile(Linear linear, Gate gate, Rows out, int columns, float sums[][STRIP],
                       int rows, int64_t strip) {
    const Rows floats = {out.data, out.stride, FLOAT32};
    if (out.type == FLOAT32 && !gate && columns == STRIP)
        write_fixed(&linear, NO_GATE, floats, STRIP, sums, rows, strip);
    else if (out.type == FLOAT32 && gate == SILU && columns == STRIP / 2)
        write_fixed(&linear, SILU, floats, STRIP / 2, sums, rows, strip);
    else
        write_fixed(&linear, gate, out, columns, sums, rows, strip);
}

// Have the first weights of this thread's next product on their way while the others finish.
static void prefetch_opening(const Linear *linear, int thread, int threads) {
    const char *strip =
        linear->weight + strip_count(linear) * thread / threads * strip_bytes(linear);
    const int64_t plane = plane_bytes(linear);
    for (int at = 0; at < NEAR_BYTES / 2; at += CACHE_LINE)
        for (int i = 0; i < plane_count(linear->type); i++) prefetch(strip + i * plane + at);
}

static void multiply_strip(const void *job, Turn turn) {
    const Tiling *tiling = job;
    const Product *p = tiling->product;
    const Linear *linear = p->linear;
    const int64_t block = turn.task / tiling->strips, strip = turn.task % tiling->strips;
    const int64_t first = tiling->tiles * block / tiling->blocks;
    const int64_t end = tiling->tiles * (block + 1) / tiling->blocks, size = strip_bytes(linear);
    const int64_t width = p->gate ? STRIP / 2 : STRIP;
    const int64_t columns = MIN(STRIP, linear->outputs - strip * STRIP) / (p->gate ? 2 : 1);

    Tile tile = {.strip = linear->weight + strip * size, tiling->chunks, plane_bytes(linear)};
    tile.ahead = tile.strip + NEAR_BYTES;
    tile.step = CACHE_LINE;
    // With several tiles there is time to fetch the whole next strip, a part during each.
    const bool leisurely = end - first > 1 && turn.next >= 0;
    const char *next = linear->weight + MAX(turn.next, 0) % tiling->strips * size;
    if (leisurely) tile.step = ceil_div(CACHE_LINE, end - first);

    _Alignas(CACHE_LINE) float sums[TILE_ROWS][STRIP];
    claim_matrix_unit();
    for (int64_t index = first; index < end; index++) {
        const int64_t row = first_row(tiling, index), rows = first_row(tiling, index + 1) - row;
        const Rows out = {row_at(p->out, row) + strip * width * size_of(p->out.type), p->out.stride,
                          p->out.type};
        for (int r = 0; r < rows; r++)
            for (int at = 0; at < columns * size_of(out.type); at += CACHE_LINE)
                __builtin_prefetch(row_at(out, r) + at, 1);
        tile.x = tiling->staged + index * tiling->tile_bytes;
        if (leisurely) tile.ahead = next + size * (index - first) / (end - first);
        multiply_tile(linear->type, rows, &tile, sums);
        write_tile(*linear, p->gate, out, columns, sums, rows, strip);
    }
    release_matrix_unit();
    if (turn.next < 0 && p->following) prefetch_opening(p->following, turn.thread, tiling->threads);
}

static void multiply(int threads, Product product) {
    if (!product.rows) return;
    const Linear *linear = product.linear;
    Tiling t = {&product, .chunks = ceil_div(linear->inputs, CHUNK), .strips = strip_count(linear),
                .tiles = ceil_div(product.rows, TILE_ROWS), .threads = threads};
    t.tile_bytes = t.chunks * CHUNK * TILE_ROWS * size_of(staged_type(linear->type));
    const int64_t cached_tiles = BLOCK_BYTES / MAX(t.tile_bytes, 1);
    t.blocks = ceil_div(t.tiles, MAX(cached_tiles, ceil_div(MIN_BLOCK_ROWS, TILE_ROWS)));
    t.staged = scratch(FOR_STAGING, t.tiles * t.tile_bytes);
    run_tasks(threads, ceil_div(product.rows, ROWS_PER_TASK), stage_rows, &t);
    run_tasks(threads, t.blocks * t.strips, multiply_strip, &t);
}
