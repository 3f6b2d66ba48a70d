// What the parts of the library call in each other.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#include "api.h"
#pragma GCC visibility pop

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { CACHE_LINE = 64, ROWS_PER_TASK = 16 };  // a task's rows, in work that goes row by row

INLINE int size_of(Type type) { return type == FLOAT32 ? 4 : type == INT8 ? 1 : 2; }
INLINE int bits_of(Code code) { return code == CODE_INT4 || code == CODE_E2M1 ? 4 : 8; }
INLINE int factors_of(Gate gate) { return gate == NO_GATE || gate == RELU2 ? 1 : 2; }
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
typedef enum {
    FOR_TASK,
    FOR_STAGING,
    FOR_CODES,
    FOR_PIECES,
    FOR_QUERIES,
    FOR_GROUPS,
    FOR_MIXTURE,
    FOR_BODY,
    FOR_STEPS,
    FOR_DECODER,
    FOR_SLOTS,
    FOR_CHANGES,
    FOR_LATENTS,
    FOR_THIN,
    PURPOSES
} Purpose;
void *scratch(Purpose purpose, size_t bytes);
