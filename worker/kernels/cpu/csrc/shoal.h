// The data that Python hands over, and what the parts of the library call in each other.
// The structures are mirrored, field for field, in ../library.py.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { CACHE_LINE = 64 };

typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT8 } Type;
typedef enum { NO_GATE, SILU, GELU_TANH } Gate;
typedef enum { OK, OUT_OF_RANGE, PEER_GONE, PEER_LATE } Status;

typedef struct {
    char *data;
    int64_t stride;  // in bytes
    int64_t type;
} Rows;

// Laid out as weights.h describes. `scale` and `bias` are padded to whole strips, or null.
typedef struct {
    char *weight;
    const float *scale, *bias;
    int64_t inputs, outputs, type;
} Linear;

typedef struct {
    char *keys, *values;
    int64_t block_stride, head_stride;  // in bytes
    int64_t blocks, heads, head_dim, block_size, type;
} Cache;

typedef struct {
    const int32_t *positions, *slots, *query_starts, *context_lens, *block_ids, *table_starts;
    int64_t sequences, table_entries;
} Batch;

typedef struct {
    const int32_t *kv_head_of;
    const float *sinks, *relative_bias;
    int64_t heads, window, causal, reach;  // a window or softcap of 0 is none
    float scale, softcap;
} AttentionSpec;

typedef struct {
    const float *attention_norm, *query_norm, *key_norm, *mlp_norm;
    Linear qkv, output, gate_up, down;
    AttentionSpec attention;
    Cache cache;
    int64_t group;
} Layer;

typedef struct {
    const Layer *layers;
    const float *final_norm, *rotary;
    int64_t layer_count, hidden, positions, gate;
    float eps;
} Decoder;

typedef struct {
    double temperature, top_k, top_p, min_p;
} Filter;

// One rank's view of the memory that its group shares.
typedef struct {
    char *segment;
    const int32_t *links;  // sockets that hang up when a peer dies
    int64_t link_count, rank, size, rounds;
    double timeout_s, extra_spin_s;
} Group;

INLINE int size_of(Type type) { return type == FLOAT32 ? 4 : type == INT8 ? 1 : 2; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
INLINE char *row_at(Rows rows, int64_t row) { return rows.data + row * rows.stride; }
INLINE Rows float_rows(float *data, int64_t width) {
    return (Rows){(char *)data, width * 4, FLOAT32};
}

// threads.c

typedef struct {
    int task;
    int next;  // the task that this thread will probably get next, or -1; worth prefetching
    int thread;
} Turn;
typedef void Work(const void *job, Turn turn);

// Run tasks 0 to count - 1. Thread t starts at task `count * t / threads`.
void run_tasks(int threads, int count, Work *work, const void *job);

// Spin for a short while, and `extra_s` more. True if `*word` no longer holds `value`.
bool spin_while_equal(_Atomic uint32_t *word, uint32_t value, double extra_s);
double seconds_now(void);

// The calling thread's own buffer for one purpose. Growing it loses its contents.
typedef enum { FOR_TASK, FOR_STAGING, FOR_QUERIES, FOR_DECODER, PURPOSES } Purpose;
void *scratch(Purpose purpose, size_t bytes);

// collective.c

EXPORT Status shoal_all_reduce(Group *group, float *x, int64_t count);
