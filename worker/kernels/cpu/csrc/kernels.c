// The kernels' entry points. This file is compiled once for each instruction set, named by ISA.
#include "decoder.h"
#include "encoder.h"
#include "sampling.h"

static int64_t packed_bytes(const Linear *linear) {
    return plane_count(linear->type) * plane_bytes(linear);
}

static void pack(int threads, const Linear *linear, int64_t first, Rows *rows, int64_t count) {
    run_tasks(threads, ceil_div(count, STRIP), linear->coding.code ? pack_coded_strip : pack_strip,
              &(WeightRows){linear, *rows, count, first});
}

static void apply_linear(int threads, const Linear *linear, Gate gate, Rows *x, int64_t rows,
                         Rows *out) {
    multiply(threads,
             (Product){.x = *x, .out = *out, .rows = rows, .linear = linear, .gate = gate});
}

static Status grouped_linear(int threads, const ExpertStack *stack, const ExpertChoice *choice,
                             Rows *x, int64_t rows, Rows *out) {
    if (!all_below(choice->experts, choice->tokens * choice->slots, stack->count))
        return OUT_OF_RANGE;
    multiply_grouped(threads, stack, choice, *x, rows, NULL, *out);
    return OK;
}

static Status weight_rows(int threads, const Linear *linear, const int64_t *ids, int64_t count,
                          float *out) {
    for (int64_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= linear->outputs) return OUT_OF_RANGE;
    run_tasks(threads, count, linear->coding.code ? look_up_coded_row : look_up_row,
              &(WeightRows){linear, float_rows(out, linear->inputs), .ids = ids});
    adapt_looked_up(threads, linear, ids, count, out);
    return OK;
}

static void rms_norm(float *x, int64_t rows, int64_t width, const Norm *norm, float *out) {
    for (int64_t at = 0; at < rows * width; at += width)
        add_norm(x + at, NULL, *norm, width, out + at);
}

enum { VALUES_PER_TASK = 4096 };
typedef struct {
    const float *x;
    float *out;
    int64_t count;
    float cap;  // 0 for GELU
} Values;

static void map_values(const void *job, Turn turn) {
    const Values *v = job;
    const int64_t first = (int64_t)turn.task * VALUES_PER_TASK;
    for (int64_t i = first; i < MIN(v->count, first + VALUES_PER_TASK); i += LANES) {
        const vec x = load_some(FLOAT32, v->x + i, v->count - i);
        store_some(FLOAT32, v->out + i, v->cap ? capped(x, v->cap) : activate(GELU_TANH, x),
                   v->count - i);
    }
}

static void gelu_tanh(int threads, const float *x, int64_t count, float *out) {
    run_tasks(threads, ceil_div(count, VALUES_PER_TASK), map_values, &(Values){x, out, count, 0});
}

static void soft_cap(int threads, float *x, int64_t count, float cap) {
    run_tasks(threads, ceil_div(count, VALUES_PER_TASK), map_values, &(Values){x, x, count, cap});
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

static Status write_kv(int threads, const Cache *cache, const int32_t *slots, int64_t tokens,
                       Rows *keys, Rows *values) {
    if (!slots_are_valid(cache, slots, tokens)) return OUT_OF_RANGE;
    run_tasks(threads, tokens, write_task, &(Write){cache, slots, *keys, *values});
    return OK;
}

static Status rotate_and_write_latent(int threads, const LatentRotation *rotation,
                                      const Cache *cache, const Batch *batch, Rows *turning,
                                      Rows *keys, Rows *queries, int64_t tokens, int64_t heads) {
    return rotate_latents(
        threads, (LatentTurning){rotation, cache, batch, *turning, *keys, *queries, tokens, heads});
}

static Status attend_all(int threads, const Cache *cache, const AttentionSpec *spec,
                         const Batch *batch, Rows *queries, int64_t tokens, Rows *out) {
    if (!tables_are_valid(cache, spec, batch, tokens)) return OUT_OF_RANGE;
    if (spec->latent)
        attend_to_latents(threads, *cache, *spec, batch, *queries, NULL, tokens, *out);
    else
        attend(threads, cache, spec, batch, *queries, NULL, tokens, *out);
    return OK;
}

static void gate(int threads, Gate gating, Rows *x, Rows *gates, int64_t rows, int64_t width,
                 float *out) {
    gate_rows(threads, (Gating){gating, *x, *gates, rows, width, out});
}

static void warp_rows(int threads, float *scores, int64_t rows, int64_t width,
                      const Filter *filters) {
    run_tasks(threads, rows, warp_row, &(Sampling){scores, width, .filters = filters});
}

static void keep_allowed(int threads, float *scores, int64_t width, const int64_t *rows,
                         int64_t count, const uint32_t *masks, int64_t words) {
    run_tasks(threads, count, mask_row, &(Masking){scores, width, rows, masks, words});
}

static void pick(int threads, float *scores, int64_t rows, int64_t width, const double *uniforms,
                 int64_t *tokens) {
    run_tasks(threads, rows, pick_token,
              &(Sampling){scores, width, .uniforms = uniforms, .tokens = tokens});
}

static const Routines routines = {
    .packed_bytes = packed_bytes,
    .pack = pack,
    .linear = apply_linear,
    .route = route,
    .grouped_linear = grouped_linear,
    .mix = mix,
    .weight_rows = weight_rows,
    .rms_norm = rms_norm,
    .gelu_tanh = gelu_tanh,
    .gelu = gelu,
    .add_layer_norm = add_layer_norm,
    .attend_whole = attend_whole,
    .encode = encode,
    .soft_cap = soft_cap,
    .write_kv = write_kv,
    .rotate_and_write = rotate_and_write,
    .rotate_and_write_latent = rotate_and_write_latent,
    .attend = attend_all,
    .gate = gate,
    .convolve = convolve,
    .recur = recur,
    .decode = run_decoder,
    .warp = warp_rows,
    .keep_allowed = keep_allowed,
    .pick = pick,
};

#define JOIN(name, isa) name##isa
#define NAMED(name, isa) JOIN(name, isa)

__attribute__((visibility("default"))) const Routines *NAMED(shoal_routines_, ISA)(void) {
    return &routines;
}
