// A whole forward pass over a list of sublayers. `Kernels.bind` in Python is the same, in small.
#pragma once

#include "additions.h"
#include "attention.h"
#include "convolution.h"
#include "experts.h"
#include "gating.h"
#include "latent.h"
#include "layer_inputs.h"
#include "pieces.h"
#include "recurrence.h"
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
    const Batch *states;  // the last batch
    int64_t tokens;  // of the whole step
} Pass;

INLINE bool has_only_scored_rows(const Pass *pass) { return pass->residual == pass->out; }

// opened = opening(before(residual += update))
static void open_body(const Pass *pass, const Sublayer *sublayer, const float *update) {
    const Linear *linear = &sublayer->opening;
    multiply_any(pass->threads,
             (Product){.x = float_rows(pass->residual, pass->hidden),
                       .out = float_rows(pass->opened, linear->outputs / factors_of(sublayer->gate)),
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
    const bool is_divided = pass->group && merge->input_widths;
    if (is_divided) TRY(gather(pass, x, merge->input_widths, pass->joined));
    if (is_divided) x = pass->joined;
    if (merge->norm.weight)
        norm_spans(pass->threads, (SpanNorming){x, pass->rows, linear->inputs, merge->norm_span,
                                                linear->inputs, merge->norm});
    float *own = is_divided ? pass->mixed : pass->update;
    multiply_any(pass->threads,
             (Product){.x = float_rows(x, linear->inputs),
                       .out = float_rows(own, linear->outputs),
                       .rows = pass->rows,
                       .linear = linear,
                       .following = following});
    return is_divided ? gather(pass, own, merge->output_widths, pass->update) : OK;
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

// The same as `run_attention`, past the last layer that stores KV. That one checked the tables.
static Status attend_with_scored_rows(const Pass *pass, const Attention *a, const Batch *batch) {
    const int64_t width = a->spec.heads * a->cache.head_dim;
    float *queries = scratch(FOR_BODY, 4 * pass->tokens * width);
    for (int64_t i = 0; i < pass->rows; i++) {
        Batch one = *batch;
        one.positions += pass->scored[i];
        if (one.rotary_positions) one.rotary_positions += pass->scored[i];
        float *own = memcpy(queries + pass->scored[i] * width, pass->opened + i * width, 4 * width);
        TRY(rotate_and_write(1, a, &one, own, 1));
    }
    attend(pass->threads, &a->cache, &a->spec, batch, float_rows(queries, width), pass->scored,
           pass->rows, float_rows(pass->mixed, width));
    return OK;
}

// mixed = attention(opened)
static Status run_attention(Pass *pass, const Sublayer *sublayer) {
    const Attention *a = &sublayer->attention;
    const Batch *batch = &pass->batches[a->group];
    const int64_t stride = sublayer->opening.outputs;
    if (has_only_scored_rows(pass)) return attend_with_scored_rows(pass, a, batch);
    if (!tables_are_valid(&a->cache, &a->spec, batch, pass->rows)) return OUT_OF_RANGE;
    for (int64_t i = 0; i < a->spanning_count; i++)
        TRY(norm_across_heads(pass, &a->spanning_norms[i], stride));
    TRY(rotate_and_write(pass->threads, a, batch, pass->opened, pass->rows));
    const bool is_last = sublayer == pass->last_mixer;
    if (is_last) keep_scored_rows(pass);
    attend(pass->threads, &a->cache, &a->spec, batch, float_rows(pass->opened, stride),
           is_last ? pass->scored : NULL, pass->rows,
           float_rows(pass->mixed, a->spec.heads * a->cache.head_dim));
    if (a->gates)
        gate_rows(pass->threads,
                  (Gating){SIGMOID, float_rows(pass->mixed, a->gates),
                           float_rows(pass->opened + stride - a->gates, stride), pass->rows,
                           a->gates, pass->mixed, .gate_rows = is_last ? pass->scored : NULL});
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

static int64_t recurrent_width(const Sublayer *sublayer) {
    const Recurrent *r = &sublayer->recurrent;
    return sublayer->kind == RECURRENT ? r->rule.heads * r->rule.value_dim : r->convolution.channels;
}

// mixed = a recurrence or a short convolution of opened, gated by other columns of it
static Status run_recurrent(Pass *pass, const Sublayer *sublayer) {
    const Recurrent *r = &sublayer->recurrent;
    const int threads = pass->threads;
    const int64_t rows = pass->rows, stride = sublayer->opening.outputs;
    const int64_t channels = r->convolution.channels, width = recurrent_width(sublayer);
    float *inner = scratch(FOR_BODY, 4 * rows * (channels + width));
    float *result = inner + rows * channels;
    Rows opened = float_rows(pass->opened, stride);
    Rows tail = float_rows(pass->opened + channels + width, stride);
    if (sublayer->kind == RECURRENT) {
        TRY(convolve(threads, &r->convolution, pass->states, &opened, rows, inner));
        TRY(recur(threads, &r->rule, pass->states, inner, &tail, rows, result));
    } else {
        gate_rows(threads, (Gating){NO_GATE, tail, opened, rows, width, inner});
        Rows gated = float_rows(inner, width);
        TRY(convolve(threads, &r->convolution, pass->states, &gated, rows, result));
    }
    if (r->head_norm.weight)
        norm_spans(threads, (SpanNorming){result, rows, width, r->rule.value_dim, r->rule.value_dim,
                                          r->head_norm});
    const int32_t *kept = sublayer == pass->last_mixer ? pass->scored : NULL;
    if (sublayer == pass->last_mixer) keep_scored_rows(pass);
    gate_rows(threads, (Gating){sublayer->kind == RECURRENT ? SILU : NO_GATE, float_rows(result, width),
                                float_rows(pass->opened + channels, stride), pass->rows, width,
                                pass->mixed, kept, kept});
    return OK;
}

INLINE bool has_state(const Sublayer *s) {
    return s->kind == RECURRENT || s->kind == SHORT_CONVOLUTION;
}

// opened = gelu(opened) * the layer's inputs
static Status run_gated_input(const Pass *pass, const Sublayer *sublayer) {
    if (pass->tokens > sublayer->gated.rows) return OUT_OF_RANGE;
    const InputGating job = {pass->opened, sublayer->gated.inputs,
                             has_only_scored_rows(pass) ? pass->scored : NULL, pass->rows,
                             sublayer->opening.outputs};
    run_tasks(pass->threads, ceil_div(pass->rows, ROWS_PER_TASK), gate_inputs, &job);
    return OK;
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
    const int64_t own = m->gate_up.outputs / factors_of(m->gate_up.gate);
    const int64_t all = m->down.linear.inputs, width = m->down.outputs;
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

typedef struct {
    const Pass *pass;
    const Fork *fork;
    float *second;
    const float *logits;  // of the fork's gate, or null
} Joining;

static void join_branches(const void *job, Turn turn) {
    const Joining *j = job;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK, hidden = j->pass->hidden;
    for (int64_t row = first; row < MIN(j->pass->rows, first + ROWS_PER_TASK); row++) {
        float *update = j->pass->update + row * hidden, *second = j->second + row * hidden;
        const Norm after_first = j->fork->after_first, after_second = j->fork->second->after;
        if (after_first.weight) add_norm(update, NULL, after_first, hidden, update);
        if (after_second.weight) add_norm(second, NULL, after_second, hidden, second);
        const float weight = j->logits ? sigmoid_of(splat(j->logits[row]))[0] : 1;
        for (int64_t i = 0; i < hidden; i++) update[i] = update[i] * weight + second[i];
    }
}

// update = gate * after_first(update) + the second branch
static Status run_second_branch(const Pass *pass, const Fork *fork) {
    Pass beside = *pass;
    beside.update = scratch(FOR_BODY, 4 * pass->rows * (pass->hidden + 1));
    float *logits = fork->gate.outputs ? beside.update + pass->rows * pass->hidden : NULL;
    if (logits)
        multiply_any(pass->threads,
                     (Product){float_rows(pass->residual, pass->hidden), float_rows(logits, 1),
                               pass->rows, &fork->gate, .norm = fork->second->before});
    open_body(&beside, fork->second, NULL);
    TRY(run_mixture(&beside, fork->second));
    run_tasks(pass->threads, ceil_div(pass->rows, ROWS_PER_TASK), join_branches,
              &(Joining){pass, fork, beside.update, logits});
    return OK;
}

// update = gain * after(update), and then it and the residual are scaled
static void finish_update(const void *job, Turn turn) {
    const Stage *f = job;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK, hidden = f->pass->hidden;
    const float gain = f->sublayer->gain, scale = f->sublayer->scale;
    for (int64_t row = first; row < MIN(f->pass->rows, first + ROWS_PER_TASK); row++) {
        float *update = f->pass->update + row * hidden;
        if (f->sublayer->after.weight) add_norm(update, NULL, f->sublayer->after, hidden, update);
        for (int64_t i = 0; gain != 1 && i < hidden; i++) update[i] *= gain;
        float *residual = f->pass->residual + row * hidden;
        for (int64_t i = 0; scale != 1 && i < hidden; i++) update[i] *= scale, residual[i] *= scale;
    }
}

static void make_room(Pass *pass, const Decoder *decoder) {
    int64_t opened = 0, mixed = 0, joined = 0;
    for (const Sublayer *s = decoder->sublayers; s < decoder->sublayers + decoder->count; s++) {
        opened = MAX(opened, s->opening.outputs / factors_of(s->gate));
        mixed = MAX(mixed, s->kind == MIXTURE ? s->mixture.down.outputs : s->closing.linear.outputs);
        joined = pass->group ? MAX(joined, s->closing.linear.inputs) : 0;
        if (has_state(s)) mixed = MAX(mixed, recurrent_width(s)), pass->last_mixer = s;
        if (s->fork.second) opened = MAX(opened, s->fork.second->opening.outputs);
        if (s->kind == LATENT) {
            mixed = MAX(mixed, s->latent.spec.heads * s->latent.out_of_latent.outputs);
            pass->last_mixer = s;
        }
        if (s->kind != ATTENTION) continue;
        mixed = MAX(mixed, s->attention.spec.heads * s->attention.cache.head_dim);
        if (s->attention.rotation.stores_kv) pass->last_mixer = s;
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

static void add_features(const Pass *pass, int64_t done) {
    add_additions(pass->batches, done, pass->tokens, pass->hidden, pass->residual,
                  has_only_scored_rows(pass) ? pass->scored : NULL, pass->rows);
}

// The decoder has at least one attention. Without a final norm, its result is in `embeddings`.
static Status run_decoder(int threads, const Decoder *decoder, Group *group, const Batch *batches,
                          int64_t groups, float *embeddings, int64_t tokens, const int32_t *scored,
                          int64_t scored_count, float *out) {
    if (!all_below(scored, scored_count, tokens)) return OUT_OF_RANGE;
    const int64_t hidden = decoder->hidden;
    Pass pass = {threads, group, batches, hidden, tokens, embeddings,
                 .scored = scored, .scored_count = scored_count, .out = out,
                 .states = batches + groups - 1, .tokens = tokens};
    make_room(&pass, decoder);
    if (decoder->tap_count && tokens > decoder->tapped_rows) return OUT_OF_RANGE;
    const bool keeps_all_rows = decoder->tap_count && decoder->taps[decoder->tap_count - 1] >
                                                          pass.last_mixer - decoder->sublayers;
    if (keeps_all_rows || !decoder->final_norm.weight) pass.last_mixer = NULL;
    for (int64_t i = 0; i < decoder->count; i++) {
        const Sublayer *sublayer = &decoder->sublayers[i];
        add_features(&pass, i);
        tap(&pass, decoder, i, i ? pass.update : NULL);
        open_body(&pass, sublayer, i ? pass.update : NULL);
        if (sublayer->kind == ATTENTION) TRY(run_attention(&pass, sublayer));
        if (has_state(sublayer)) TRY(run_recurrent(&pass, sublayer));
        if (sublayer->kind == LATENT) TRY(run_latent(&pass, sublayer));
        if (sublayer->kind == GATED_INPUT) TRY(run_gated_input(&pass, sublayer));
        const bool is_in_place = sublayer->kind == MLP || sublayer->kind == GATED_INPUT;
        if (sublayer->kind == MIXTURE)
            TRY(run_mixture(&pass, sublayer));
        else
            TRY(close_body(&pass, &sublayer->closing, is_in_place ? pass.opened : pass.mixed,
                           i + 1 < decoder->count ? &sublayer[1].opening : NULL));
        if (sublayer->fork.second) TRY(run_second_branch(&pass, &sublayer->fork));
        if (sublayer->after.weight || sublayer->gain != 1 || sublayer->scale != 1)
            run_tasks(threads, ceil_div(pass.rows, ROWS_PER_TASK), finish_update,
                      &(Stage){&pass, sublayer});
    }
    add_features(&pass, decoder->count);
    tap(&pass, decoder, decoder->count, pass.update);
    if (!decoder->final_norm.weight) {
        for (int64_t i = 0; i < tokens * hidden; i++) embeddings[i] += pass.update[i];
        return OK;
    }
    if (keeps_all_rows) keep_scored_rows(&pass);
    for (int64_t i = 0; i < scored_count; i++) {
        const float *update = pass.update + (keeps_all_rows ? scored[i] : i) * hidden;
        add_norm(out + i * hidden, update, decoder->final_norm, hidden, out + i * hidden);
    }
    return OK;
}
