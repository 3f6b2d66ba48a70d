// The kernels' entry points. This file is compiled once for each instruction set, whose name ISA
// ends each symbol: shoal_linear_avx2, shoal_linear_portable and so on.
#include "decoder.h"
#include "sampling.h"

#define JOIN(name, isa) shoal_##name##_##isa
#define NAMED(name, isa) JOIN(name, isa)
#define ENTRY(name) EXPORT Status NAMED(name, ISA)

EXPORT int64_t NAMED(packed_bytes, ISA)(const Linear *linear) {
    return plane_count(linear->type) * plane_bytes(linear);
}

// The weight starts as zeros, and `first` is the first output of a strip.
ENTRY(pack)(int threads, const Linear *linear, int64_t first, Rows *rows, int64_t count) {
    run_tasks(threads, ceil_div(count, STRIP), pack_strip,
              &(WeightRows){linear, *rows, count, first});
    return OK;
}

ENTRY(linear)(int threads, const Linear *linear, Gate gate, Rows *x, int64_t rows, Rows *out) {
    multiply(threads,
             (Product){.x = *x, .out = *out, .rows = rows, .linear = linear, .gate = gate});
    return OK;
}

ENTRY(weight_rows)(int threads, const Linear *linear, const int64_t *ids, int64_t count,
                   float *out) {
    for (int64_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= linear->outputs) return OUT_OF_RANGE;
    run_tasks(threads, count, look_up_row,
              &(WeightRows){linear, float_rows(out, linear->inputs), .ids = ids});
    return OK;
}

ENTRY(rms_norm)(float *x, int64_t rows, int64_t width, const float *weight, float eps, float *out) {
    for (int64_t at = 0; at < rows * width; at += width)
        add_norm(x + at, NULL, weight, eps, width, out + at);
    return OK;
}

enum { VALUES_PER_TASK = 4096 };
typedef struct {
    const float *x;
    float *out;
    int64_t count;
} Values;

static void gelu_task(const void *job, Turn turn) {
    const Values *v = job;
    const int64_t first = (int64_t)turn.task * VALUES_PER_TASK;
    for (int64_t i = first; i < MIN(v->count, first + VALUES_PER_TASK); i += LANES) {
        const vec x = load_some(FLOAT32, v->x + i, v->count - i);
        store_some(FLOAT32, v->out + i, activate(GELU_TANH, x), v->count - i);
    }
}

ENTRY(gelu_tanh)(int threads, const float *x, int64_t count, float *out) {
    run_tasks(threads, ceil_div(count, VALUES_PER_TASK), gelu_task, &(Values){x, out, count});
    return OK;
}

typedef struct {
    const Cache *cache;
    const int32_t *slots;
    Rows keys, values;
} Write;

static void write_task(const void *job, Turn turn) {
    const Write *write = job;
    write_token(write->cache, write->slots[turn.task], write->keys.type,
                row_at(write->keys, turn.task), row_at(write->values, turn.task));
}

ENTRY(write_kv)(int threads, const Cache *cache, const int32_t *slots, int64_t tokens, Rows *keys,
                Rows *values) {
    if (!slots_are_valid(cache, slots, tokens)) return OUT_OF_RANGE;
    run_tasks(threads, tokens, write_task, &(Write){cache, slots, *keys, *values});
    return OK;
}

ENTRY(rotate_and_write)(int threads, const Decoder *decoder, const Batch *batch, float *qkv,
                        int64_t tokens) {
    return rotate_and_write(threads, (Rotation){decoder, decoder->layers, batch, qkv, tokens});
}

ENTRY(attend)(int threads, const Cache *cache, const AttentionSpec *spec, const Batch *batch,
              Rows *queries, int64_t tokens, Rows *out) {
    if (!tables_are_valid(cache, spec, batch, tokens)) return OUT_OF_RANGE;
    attend(threads, cache, spec, batch, *queries, NULL, tokens, *out);
    return OK;
}

ENTRY(decode)(int threads, const Decoder *decoder, Group *group, const Batch *batches,
              float *embeddings, int64_t tokens, const int32_t *scored, int64_t count, float *out) {
    return run_decoder(threads, decoder, group, batches, embeddings, tokens, scored, count, out);
}

ENTRY(warp)(int threads, float *scores, int64_t rows, int64_t width, const Filter *filters) {
    run_tasks(threads, rows, warp_row, &(Sampling){scores, width, .filters = filters});
    return OK;
}

ENTRY(pick)(int threads, float *scores, int64_t rows, int64_t width, const double *uniforms,
            int64_t *tokens) {
    run_tasks(threads, rows, pick_token,
              &(Sampling){scores, width, .uniforms = uniforms, .tokens = tokens});
    return OK;
}
