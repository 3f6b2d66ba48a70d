// Chooses each token's experts by a rule, as ../../routing.py does.
#pragma once

#include <float.h>

#include "vector.h"

// Merits are finite, so that NaN in a token still gives it real experts, each of them once.
#define STRUCK_OUT (-INFINITY)

// The first of the largest.
static int64_t best_of(const float *merits, int64_t count) {
    int64_t best = 0;
    float most = merits[0];
    for (int64_t i = 1; i < count; i++)
        if (merits[i] > most) most = merits[best = i];
    return best;
}

// `scores` has room for whole vectors.
static void score_experts(const RoutingRule *rule, const float *logits, float *scores) {
    const int64_t count = rule->routed;
    const float peak = rule->sigmoid ? 0 : logits[best_of(logits, count)];
    for (int64_t i = 0; i < count; i += LANES) {
        const vec x = load_some(FLOAT32, logits + i, count - i);
        store(scores + i, rule->sigmoid ? sigmoid_of(x) : exp_of(x - peak));
    }
    if (rule->sigmoid) return;
    float total = 0;
    for (int64_t i = 0; i < count; i++) total += scores[i];
    for (int64_t i = 0; i < count; i++) scores[i] /= total;
}

static void strike_out_groups(const RoutingRule *rule, float *merits, float *standings) {
    const int64_t size = rule->routed / rule->groups;
    for (int64_t group = 0; group < rule->groups; group++) {
        float first = STRUCK_OUT, second = STRUCK_OUT;
        for (const float *m = merits + group * size; m < merits + (group + 1) * size; m++) {
            second = MAX(second, MIN(first, *m));
            first = MAX(first, *m);
        }
        standings[group] = MAX(first + second, -FLT_MAX);
    }
    for (int64_t kept = 0; kept < rule->kept_groups; kept++)
        standings[best_of(standings, rule->groups)] = STRUCK_OUT;
    for (int64_t i = 0; i < rule->routed; i++)
        if (standings[i / size] != STRUCK_OUT) merits[i] = STRUCK_OUT;
}

static void route_token(const RoutingRule *rule, const float *logits, int32_t *experts,
                        float *weights) {
    const int64_t room = round_up(rule->routed, LANES);
    float *scores = scratch(FOR_TASK, 4 * (2 * room + rule->groups)), *merits = scores + room;
    const bool is_grouped = rule->kept_groups < rule->groups;
    score_experts(rule, logits, scores);
    for (int64_t i = 0; i < rule->routed; i++) {
        float merit = is_grouped ? scores[i] : logits[i];
        if (rule->choice_bias) merit = scores[i] + rule->choice_bias[i];
        merits[i] = MAX(merit, -FLT_MAX);
    }
    if (is_grouped) strike_out_groups(rule, merits, merits + room);
    float total = 0;
    for (int64_t slot = 0; slot < rule->chosen; slot++) {
        experts[slot] = best_of(merits, rule->routed);
        merits[experts[slot]] = STRUCK_OUT;
        total += weights[slot] = scores[experts[slot]];
    }
    for (int64_t slot = 0; slot < rule->chosen; slot++) {
        if (rule->normalize) weights[slot] /= total + 1e-20f;
        weights[slot] *= rule->scale;
        if (rule->expert_scales) weights[slot] *= rule->expert_scales[experts[slot]];
    }
    for (int64_t i = 0; i < rule->shared; i++) {
        experts[rule->chosen + i] = rule->routed + i;
        weights[rule->chosen + i] =
            rule->shared_gate ? sigmoid_of(splat(logits[rule->routed]))[0] : 1;
    }
}

typedef struct {
    const RoutingRule *rule;
    const float *logits;
    const ExpertChoice *choice;
} Routing;

static void route_tokens(const void *job, Turn turn) {
    const Routing *r = job;
    const ExpertChoice *c = r->choice;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK;
    for (int64_t token = first; token < MIN(c->tokens, first + ROWS_PER_TASK); token++)
        route_token(r->rule, r->logits + token * (r->rule->routed + r->rule->shared_gate),
                    c->experts + token * c->slots, c->weights + token * c->slots);
}

static void route(int threads, const RoutingRule *rule, const float *logits,
                  const ExpertChoice *choice) {
    run_tasks(threads, ceil_div(choice->tokens, ROWS_PER_TASK), route_tokens,
              &(Routing){rule, logits, choice});
}
