// Matrix products: activations are staged in tiles, then each task takes one strip of weights
// through a block of rows while it prefetches its next strip.
#pragma once

#include "norm.h"
#include "tile.h"

enum {
    BLOCK_BYTES = 384 << 10,  // staged activations that stay in a core's second-level cache
    MIN_BLOCK_ROWS = 48,      // with fewer, a core waits for the weights
    ROWS_PER_TASK = 16,       // for work that goes row by row
};

typedef struct {
    Rows x, out;
    int64_t rows;
    const Linear *linear;
    Gate gate;
    // With a `norm`, `update` is first added to `x`, and the product is of the sum's RMSNorm.
    const float *norm, *update;
    float eps;
    const Linear *following;  // whose weights to prefetch when there are no more of these
} Product;

typedef struct {
    const Product *product;
    char *staged;
    int64_t chunks, strips, tile_rows, tile_bytes, tiles, blocks;
    int threads;
} Tiling;

INLINE int64_t strip_bytes(const Linear *linear) {
    return round_up(linear->inputs, CHUNK) * STRIP * size_of(linear->type);
}

INLINE int64_t strip_count(const Linear *linear) { return ceil_div(linear->outputs, STRIP); }

static void stage_rows(const void *job, Turn turn) {
    const Tiling *tiling = job;
    const Product *p = tiling->product;
    const int64_t width = p->linear->inputs, first = (int64_t)turn.task * ROWS_PER_TASK;
    const Type type = staged_type(p->linear->type);
    for (int64_t row = first; row < MIN(p->rows, first + ROWS_PER_TASK); row++) {
        char *from = row_at(p->x, row);
        if (p->norm) {
            float *normed = scratch(FOR_TASK, width * 4);
            const float *update = p->update ? p->update + row * width : NULL;
            add_norm((float *)from, update, p->norm, p->eps, width, normed);
            from = (char *)normed;
        }
        char *to = tiling->staged + row / tiling->tile_rows * tiling->tile_bytes +
                   row % tiling->tile_rows * CHUNK * size_of(type);
        for (int64_t i = 0; i < tiling->chunks * CHUNK; i += LANES) {
            vec x = splat(0);
            if (i < width) x = load_some(p->x.type, from + i * size_of(p->x.type), width - i);
            store_as(type, to + (i / CHUNK * TILE_ROWS * CHUNK + i % CHUNK) * size_of(type), x);
        }
    }
}

INLINE vec activate(Gate gate, vec x) {
    if (gate == SILU) return x * sigmoid_of(x);
    return x * sigmoid_of(1.5957691216f * fma_of(x * x, 0.044715f * x, x));  // the tanh form of GELU
}

INLINE vec finished_sum(const Linear *linear, const float *sums, int64_t strip, int column) {
    vec x = load(sums + column);
    if (linear->scale) x *= load(linear->scale + strip * STRIP + column);
    if (linear->bias) x += load(linear->bias + strip * STRIP + column);
    return x;
}

// A gated strip holds the gates of STRIP / 2 outputs, then the values that they multiply.
static void write_tile(const Product *product, float sums[][STRIP], int64_t first_row, int rows,
                       int64_t strip) {
    const Linear linear = *product->linear;
    const Rows out = product->out;
    const Gate gate = product->gate;
    const int64_t width = gate ? STRIP / 2 : STRIP, outputs = linear.outputs / (gate ? 2 : 1);
    const int64_t columns = MIN(width, outputs - strip * width);
    for (int r = 0; r < rows; r++) {
        char *to = row_at(out, first_row + r) + strip * width * size_of(out.type);
        for (int column = 0; column < columns; column += LANES) {
            vec x = finished_sum(&linear, sums[r], strip, column);
            if (gate) x = activate(gate, x) * finished_sum(&linear, sums[r], strip, column + width);
            store_some(out.type, to + column * size_of(out.type), x, columns - column);
        }
    }
}

static void multiply_strip(const void *job, Turn turn) {
    const Tiling *tiling = job;
    const Product *p = tiling->product;
    const int64_t block = turn.task / tiling->strips, strip = turn.task % tiling->strips;
    const int64_t first = tiling->tiles * block / tiling->blocks;
    const int64_t end = tiling->tiles * (block + 1) / tiling->blocks, size = strip_bytes(p->linear);
    Tile tile = {.strip = p->linear->weight + strip * size, .chunks = tiling->chunks};
    tile.ahead = tile.strip;
    if (turn.next >= 0) {
        tile.ahead = p->linear->weight + turn.next % tiling->strips * size;
        tile.ahead_bytes = size / (end - first);
    } else if (p->following) {
        int64_t opening = strip_count(p->following) * turn.thread / tiling->threads;
        tile.ahead = p->following->weight + opening * strip_bytes(p->following);
        tile.ahead_bytes = size / (end - first);
    }
    _Alignas(CACHE_LINE) float sums[TILE_ROWS][STRIP];
    claim_matrix_unit();
    for (int64_t index = first; index < end; index++, tile.ahead += tile.ahead_bytes) {
        int64_t row = index * tiling->tile_rows, rows = MIN(tiling->tile_rows, p->rows - row);
        tile.x = tiling->staged + index * tiling->tile_bytes;
        if (tile.chunks) multiply_tile(p->linear->type, rows, &tile, sums);
        else memset(sums, 0, sizeof sums);
        write_tile(p, sums, row, rows, strip);
    }
    release_matrix_unit();
}

static void multiply(int threads, Product product) {
    if (!product.rows) return;
    const Linear *linear = product.linear;
    Tiling t = {&product, .chunks = ceil_div(linear->inputs, CHUNK), .strips = strip_count(linear),
                .tiles = ceil_div(product.rows, TILE_ROWS), .threads = threads};
    t.tile_rows = ceil_div(product.rows, t.tiles);  // even tiles, as a thin one is slow
    t.tile_bytes = t.chunks * CHUNK * TILE_ROWS * size_of(staged_type(linear->type));
    t.blocks = ceil_div(t.tiles, MAX(BLOCK_BYTES / MAX(t.tile_bytes, 1), ceil_div(MIN_BLOCK_ROWS, TILE_ROWS)));
    t.staged = scratch(FOR_STAGING, t.tiles * t.tile_bytes);
    run_tasks(threads, ceil_div(product.rows, ROWS_PER_TASK), stage_rows, &t);
    run_tasks(threads, t.blocks * t.strips, multiply_strip, &t);
}

typedef struct {
    const Linear *linear;
    const int64_t *ids;
    int64_t count;
    float *out;
} Lookup;

static void look_up_rows(const void *job, Turn turn) {
    const Lookup *lookup = job;
    const Linear *linear = lookup->linear;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK;
    for (int64_t row = first; row < MIN(lookup->count, first + ROWS_PER_TASK); row++) {
        int64_t id = lookup->ids[row], lane = id % LANES, column = id % STRIP - lane;
        const char *strip = linear->weight + id / STRIP * strip_bytes(linear);
        float scale = linear->scale ? linear->scale[id] : 1, *to = lookup->out + row * linear->inputs;
        for (int64_t k = 0; k < linear->inputs; k++) {
            const char *pair = strip + k / 2 * 2 * STRIP * size_of(linear->type);
            to[k] = load_weights(linear->type, pair, k % 2, column)[lane] * scale;
        }
    }
}
