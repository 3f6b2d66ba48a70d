// A whole forward pass over a list of sublayers. `Kernels.bind` in Python is the same, in small.
#pragma once

#include "attention.h"
#include "experts.h"
#include "latent.h"
#include "rotation.h"
#include "routing.h"

#define TRY(call)                   \
    do {                            \
        const Status failed = call; \
        if (failed) return failed;  \
    } while (0)

typedef struct {
    int threads;
    Group *group;  // null for a single rank
    const Batch *batches;
    int64_t hidden, rows;
    float *residual;
    float *update;  // what the last sublayer has yet to add to the residual
    // The rank's own columns after a body's opening and before its closing, and all ranks' columns.
    float *opened, *mixed, *joined;
    // From this sublayer's KV on, only the scored rows matter. They go on in `out`.
    const Sublayer *last_mixer;
    const int32_t *scored;
    int64_t scored_count;
    float *out;
} Pass;

// opened = opening(before(residual += update))
static void open_body(const Pass *pass, const Sublayer *sublayer, const float *update) {
    const Linear *linear = &sublayer->opening;
    multiply(pass->threads,
             (Product){.x = float_rows(pass->residual, pass->hidden),
                       .out = float_rows(pass->opened, linear->outputs / (sublayer->gate ? 2 : 1)),
                       .rows = pass->rows,
                       .linear = linear,
                       .gate = sublayer->gate,
                       .following = sublayer->kind == MIXTURE ? NULL : &sublayer->closing.linear,
                       .norm = sublayer->before,
                       .update = update});
}

static Status gather(const Pass *pass, const float *own, const int64_t *widths, float *joined) {
    return shoal_gather(pass->group, (const char *)own, pass->rows, widths, (char *)joined);
}

// update = closing(x), of whose outputs each rank computes some
static Status close_body(const Pass *pass, const Merge *merge, float *x, const Linear *following) {
    const Linear *linear = &merge->linear;
    if (pass->group) TRY(gather(pass, x, merge->input_widths, pass->joined));
    float *own = pass->group ? pass->mixed : pass->update;
    multiply(pass->threads,
             (Product){.x = float_rows(pass->group ? pass->joined : x, linear->inputs),
                       .out = float_rows(own, linear->outputs),
                       .rows = pass->rows,
                       .linear = linear,
                       .following = following});
    return pass->group ? gather(pass, own, merge->output_widths, pass->update) : OK;
}

static Status norm_across_heads(const Pass *pass, const SpanningNorm *n, int64_t stride) {
    float *own = pass->opened + n->column, *whole = pass->group ? pass->joined : pass->mixed;
    for (int64_t row = 0; row < pass->rows; row++)
        memcpy(pass->mixed + row * n->count, own + row * stride, 4 * n->count);
    if (pass->group) TRY(gather(pass, pass->mixed, n->widths, whole));
    for (int64_t row = 0; row < pass->rows; row++, whole += n->whole) {
        add_norm(whole, NULL, n->norm, n->whole, whole);
        memcpy(own + row * stride, whole + n->start, 4 * n->count);
    }
    return OK;
}

static void keep_scored_rows(Pass *pass) {
    for (int64_t i = 0; i < pass->scored_count; i++)
        memcpy(pass->out + i * pass->hidden, pass->residual + pass->scored[i] * pass->hidden,
               4 * pass->hidden);
    pass->residual = pass->out;
    pass->rows = pass->scored_count;
}

// mixed = attention(opened)
static Status run_attention(Pass *pass, const Sublayer *sublayer) {
    const Attention *a = &sublayer->attention;
    const Batch *batch = &pass->batches[a->group];
    const int64_t stride = sublayer->opening.outputs;
    if (!tables_are_valid(&a->cache, &a->spec, batch, pass->rows)) return OUT_OF_RANGE;
    for (int64_t i = 0; i < a->spanning_count; i++)
        TRY(norm_across_heads(pass, &a->spanning_norms[i], stride));
    TRY(rotate_and_write(pass->threads, a, batch, pass->opened, pass->rows));
    const bool is_last = sublayer == pass->last_mixer;
    if (is_last) keep_scored_rows(pass);
    attend(pass->threads, &a->cache, &a->spec, batch, float_rows(pass->opened, stride),
           is_last ? pass->scored : NULL, pass->rows,
           float_rows(pass->mixed, a->spec.heads * a->cache.head_dim));
    return OK;
}

// mixed = latent attention(opened)
static Status run_latent(Pass *pass, const Sublayer *sublayer) {
    const Latent *l = &sublayer->latent;
    const int64_t tokens = pass->rows;
    const bool is_last = sublayer == pass->last_mixer;
    if (is_last) keep_scored_rows(pass);
    return apply_latent(pass->threads, l, &pass->batches[l->group],
                        float_rows(pass->opened, sublayer->opening.outputs), tokens,
                        is_last ? pass->scored : NULL, pass->rows, pass->mixed);
}

typedef struct {
    const Pass *pass;
    const Sublayer *sublayer;
} Stage;

// update = the experts' input, as the last update has been added by now
static void norm_for_experts(const void *job, Turn turn) {
    const Stage *s = job;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK, hidden = s->pass->hidden;
    for (int64_t row = first; row < MIN(s->pass->rows, first + ROWS_PER_TASK); row++)
        add_norm(s->pass->residual + row * hidden, NULL, s->sublayer->mixture.norm, hidden,
                 s->pass->update + row * hidden);
}

// update = the sum of the experts that the logits in `opened` choose
static Status run_mixture(const Pass *pass, const Sublayer *sublayer) {
    const Mixture *m = &sublayer->mixture;
    const int threads = pass->threads;
    const int64_t slots = m->rule.chosen + m->rule.shared, pairs = pass->rows * slots;
    const int64_t own = m->gate_up.outputs / 2, all = m->down.linear.inputs, width = m->down.outputs;
    float *inner = scratch(FOR_MIXTURE, 4 * pairs * (own + width + 2 + (pass->group ? all : 0)));
    float *results = inner + pairs * own, *weights = results + pairs * width;
    float *joined = pass->group ? weights + 2 * pairs : inner;
    const ExpertChoice choice = {(int32_t *)(weights + pairs), weights, pass->rows, slots};

    route(threads, &m->rule, pass->opened, &choice);
    if (m->norm.weight)
        run_tasks(threads, ceil_div(pass->rows, ROWS_PER_TASK), norm_for_experts,
                  &(Stage){pass, sublayer});
    const Rows x = float_rows(m->norm.weight ? pass->update : pass->residual, pass->hidden);
    multiply_grouped(threads, &m->gate_up, &choice, x, pass->rows,
                     m->rule.weighs_inputs ? weights : NULL, float_rows(inner, own));
    for (int64_t pair = 0; m->rule.weighs_inputs && pair < pairs; pair++) weights[pair] = 1;
    if (pass->group)
        TRY(shoal_gather(pass->group, (char *)inner, pairs, sublayer->closing.input_widths,
                         (char *)joined));
    multiply_grouped(threads, &m->down, &choice, float_rows(joined, all), pairs, NULL,
                     float_rows(results, width));
    mix(threads, &choice, results, width, pass->group ? pass->mixed : pass->update);
    return pass->group ? gather(pass, pass->mixed, sublayer->closing.output_widths, pass->update)
                       : OK;
}

// update = gain * after(update)
static void finish_update(const void *job, Turn turn) {
    const Stage *f = job;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK, hidden = f->pass->hidden;
    const float gain = f->sublayer->gain;
    for (int64_t row = first; row < MIN(f->pass->rows, first + ROWS_PER_TASK); row++) {
        float *update = f->pass->update + row * hidden;
        if (f->sublayer->after.weight) add_norm(update, NULL, f->sublayer->after, hidden, update);
        for (int64_t i = 0; gain != 1 && i < hidden; i++) update[i] *= gain;
    }
}

static void make_room(Pass *pass, const Decoder *decoder) {
    int64_t opened = 0, mixed = 0, joined = 0;
    for (const Sublayer *s = decoder->sublayers; s < decoder->sublayers + decoder->count; s++) {
        opened = MAX(opened, s->opening.outputs / (s->gate ? 2 : 1));
        mixed = MAX(mixed, s->kind == MIXTURE ? s->mixture.down.outputs : s->closing.linear.outputs);
        joined = pass->group ? MAX(joined, s->closing.linear.inputs) : 0;
        if (s->kind == LATENT) {
            mixed = MAX(mixed, s->latent.spec.heads * s->latent.out_of_latent.outputs);
            pass->last_mixer = s;
        }
        if (s->kind != ATTENTION) continue;
        mixed = MAX(mixed, s->attention.spec.heads * s->attention.cache.head_dim);
        pass->last_mixer = s;
    }
    const int64_t room = round_up(MAX(pass->rows, pass->scored_count), LANES);
    pass->update = scratch(FOR_DECODER, 4 * room * (pass->hidden + opened + mixed + joined));
    pass->opened = pass->update + room * pass->hidden;
    pass->mixed = pass->opened + room * opened;
    pass->joined = pass->mixed + room * mixed;
}

// Copy out residual + update, if a draft head reads the states after `done` sublayers.
static void tap(const Pass *pass, const Decoder *decoder, int64_t done, const float *update) {
    const int64_t hidden = pass->hidden;
    for (int64_t t = 0; t < decoder->tap_count; t++)
        for (int64_t row = 0; decoder->taps[t] == done && row < pass->rows; row++) {
            float *to = decoder->tapped + (row * decoder->tap_count + t) * hidden;
            memcpy(to, pass->residual + row * hidden, 4 * hidden);
            for (int64_t i = 0; update && i < hidden; i++) to[i] += update[row * hidden + i];
        }
}

// The decoder has at least one attention.
static Status run_decoder(int threads, const Decoder *decoder, Group *group, const Batch *batches,
                          float *embeddings, int64_t tokens, const int32_t *scored,
                          int64_t scored_count, float *out) {
    if (!all_below(scored, scored_count, tokens)) return OUT_OF_RANGE;
    const int64_t hidden = decoder->hidden;
    Pass pass = {threads, group, batches, hidden, tokens, embeddings,
                 .scored = scored, .scored_count = scored_count, .out = out};
    make_room(&pass, decoder);
    if (decoder->tap_count && tokens > decoder->tapped_rows) return OUT_OF_RANGE;
    const bool keeps_all_rows = decoder->tap_count && decoder->taps[decoder->tap_count - 1] >
                                                          pass.last_mixer - decoder->sublayers;
    if (keeps_all_rows) pass.last_mixer = NULL;
    for (int64_t i = 0; i < decoder->count; i++) {
        const Sublayer *sublayer = &decoder->sublayers[i];
        tap(&pass, decoder, i, i ? pass.update : NULL);
        open_body(&pass, sublayer, i ? pass.update : NULL);
        if (sublayer->kind == ATTENTION) TRY(run_attention(&pass, sublayer));
        if (sublayer->kind == LATENT) TRY(run_latent(&pass, sublayer));
        if (sublayer->kind == MIXTURE)
            TRY(run_mixture(&pass, sublayer));
        else
            TRY(close_body(&pass, &sublayer->closing,
                           sublayer->kind == MLP ? pass.opened : pass.mixed,
                           i + 1 < decoder->count ? &sublayer[1].opening : NULL));
        if (sublayer->after.weight || sublayer->gain != 1)
            run_tasks(threads, ceil_div(pass.rows, ROWS_PER_TASK), finish_update,
                      &(Stage){&pass, sublayer});
    }
    tap(&pass, decoder, decoder->count, pass.update);
    if (keeps_all_rows) keep_scored_rows(&pass);
    for (int64_t i = 0; i < scored_count; i++) {
        const float *update = pass.update + (keeps_all_rows ? scored[i] : i) * hidden;
        add_norm(out + i * hidden, update, decoder->final_norm, hidden, out + i * hidden);
    }
    return OK;
}
