// A causal convolution of each channel. Its state is [taps - 1][channels], oldest first.
#pragma once

#include "product.h"
#include "state.h"

enum { CHANNELS_PER_TASK = 1024, MAX_TAPS = 16 };

typedef struct {
    const Convolution *convolution;
    const Batch *batch;
    Rows x;
    float *out;
    int64_t pieces;  // tasks for each sequence
} Convolving;

static void convolve_channels(const void *job, Turn turn) {
    const Convolving *v = job;
    const Convolution *c = v->convolution;
    const int64_t sequence = turn.task / v->pieces, first = turn.task % v->pieces * CHANNELS_PER_TASK;
    const int64_t start = v->batch->query_starts[sequence], end = v->batch->query_starts[sequence + 1];
    const int64_t count = MIN(CHANNELS_PER_TASK, c->channels - first), last = c->taps - 1;
    if (start == end) return;

    float *earlier = scratch(FOR_TASK, 4 * c->taps * count);
    const float *inputs[MAX_TAPS];
    for (int64_t tap = 0; tap < last; tap++) {
        read_state(&c->state, v->batch, sequence, tap * c->channels + first, count,
                   earlier + tap * count);
        inputs[tap] = earlier + tap * count;
    }
    for (int64_t token = start; token < end; token++) {
        inputs[last] = (float *)row_at(v->x, token) + first;
        for (int64_t i = 0; i < count; i += LANES) {
            const float *weight = c->weight + first + i;
            vec sum = c->bias ? load_some(FLOAT32, c->bias + first + i, count - i) : splat(0);
            for (int64_t tap = 0; tap <= last; tap++, weight += c->channels)
                sum = fma_of(load_some(FLOAT32, inputs[tap] + i, count - i),
                             load_some(FLOAT32, weight, count - i), sum);
            store_some(FLOAT32, v->out + token * c->channels + first + i,
                       c->silu ? activate(SILU, sum) : sum, count - i);
        }
        for (int64_t tap = 0; tap < last; tap++) {
            inputs[tap] = inputs[tap + 1];
            write_state(&c->state, v->batch, token, tap * c->channels + first, count, inputs[tap]);
        }
    }
}

static Status convolve(int threads, const Convolution *c, const Batch *batch, Rows *x,
                       int64_t tokens, float *out) {
    if (c->taps > MAX_TAPS || !states_are_valid(&c->state, (c->taps - 1) * c->channels, batch, tokens))
        return OUT_OF_RANGE;
    Convolving job = {c, batch, *x, out, ceil_div(c->channels, CHANNELS_PER_TASK)};
    run_tasks(threads, batch->sequences * job.pieces, convolve_channels, &job);
    return OK;
}
