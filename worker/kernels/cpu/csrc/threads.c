// The process's one thread pool.
//
// A job is a count of tasks, and it ends when they are done, whoever did them. No thread is waited
// for unless it holds a task, so losing a core to another process costs only that core.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "shoal.h"

enum { MAX_THREADS = 256 };

// A waiter first keeps its core, then offers it to anyone else who is ready, then sleeps.
static const double KEEP_CORE_S = 40e-6, STAY_AWAKE_S = 300e-6;

// A word that threads can sleep on until it changes.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Signal;

// The tasks left to one thread: the first in the low half, the end in the high half. The owner
// takes from the front and others from the back, so that each reads weights in one direction.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t bounds;
} Share;

static struct {
    pthread_mutex_t in_use;
    int workers;
    Signal started, finished;  // counts of jobs
    // `work` and `job` may be read only while holding a task, which keeps the job from ending.
    _Alignas(CACHE_LINE) Work *work;
    const void *job;
    _Atomic int threads, unfinished;
    Share shares[MAX_THREADS];
} pool;

static pthread_key_t scratch_key;

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

bool spin_while_equal(_Atomic uint32_t *word, uint32_t value, double extra_s) {
    for (double start = 0;;) {
        for (int spin = 0; spin < 32; spin++) {
            if (atomic_load(word) != value) return true;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            __asm__ volatile("yield");
#endif
        }
        double now = seconds_now();
        if (start == 0) start = now;
        if (now - start > STAY_AWAKE_S + extra_s) return false;
        if (now - start > KEEP_CORE_S) sched_yield();
    }
}

static void await_change(Signal *signal, uint32_t seen) {
    if (spin_while_equal(&signal->value, seen, 0)) return;
    pthread_mutex_lock(&signal->lock);
    signal->sleepers++;
    while (signal->value == seen) pthread_cond_wait(&signal->changed, &signal->lock);
    signal->sleepers--;
    pthread_mutex_unlock(&signal->lock);
}

static void announce(Signal *signal) {
    signal->value++;
    if (!signal->sleepers) return;
    pthread_mutex_lock(&signal->lock);  // a sleeper is now either waiting or yet to look
    pthread_mutex_unlock(&signal->lock);
    pthread_cond_broadcast(&signal->changed);
}

static bool claim(Share *share, bool from_front, Turn *turn) {
    uint64_t bounds = atomic_load(&share->bounds);
    for (;;) {
        int first = (uint32_t)bounds, end = bounds >> 32;
        if (first == end) return false;
        uint64_t rest = from_front ? bounds + 1 : bounds - (1ull << 32);
        if (atomic_compare_exchange_weak(&share->bounds, &bounds, rest)) {
            turn->task = from_front ? first : end - 1;
            turn->next = end - first == 1 ? -1 : from_front ? first + 1 : end - 2;
            return true;
        }
    }
}

static void take_part(int thread) {
    int threads = pool.threads, done = 0;
    if (thread >= threads) return;
    Turn turn = {.thread = thread};
    for (int step = 0; step < threads; step++)
        for (; claim(&pool.shares[(thread + step) % threads], step == 0, &turn); done++)
            pool.work(pool.job, turn);
    if (done && atomic_fetch_sub(&pool.unfinished, done) == done) announce(&pool.finished);
}

static void *serve(void *thread) {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "shoal-kernels");
#endif
    for (;;) {
        uint32_t seen = pool.started.value;
        take_part((intptr_t)thread);
        await_change(&pool.started, seen);
    }
    return NULL;
}

// A thread that cannot be started is not missed: the others take its share.
static void add_workers(int count) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool.workers < count) {
        pthread_t worker;
        if (!pthread_create(&worker, NULL, serve, (void *)(intptr_t)++pool.workers))
            pthread_detach(worker);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void run_tasks(int threads, int count, Work *work, const void *job) {
    threads = MIN(MIN(threads, MAX_THREADS), count);
    if (threads <= 1) {
        for (int task = 0; task < count; task++)
            work(job, (Turn){task, task + 1 < count ? task + 1 : -1, 0});
        return;
    }
    pthread_mutex_lock(&pool.in_use);
    if (pool.workers < threads - 1) add_workers(threads - 1);
    uint32_t finished = pool.finished.value;
    pool.work = work;
    pool.job = job;
    atomic_store_explicit(&pool.threads, threads, memory_order_relaxed);
    atomic_store_explicit(&pool.unfinished, count, memory_order_relaxed);
    for (uint64_t t = 0; t < (uint64_t)threads; t++) {
        uint64_t first = count * t / threads, end = count * (t + 1) / threads;
        atomic_store_explicit(&pool.shares[t].bounds, first | end << 32, memory_order_release);
    }
    announce(&pool.started);
    take_part(0);
    await_change(&pool.finished, finished);
    pthread_mutex_unlock(&pool.in_use);
}

typedef struct {
    void *data;
    size_t bytes;
} Buffer;

static void *allocate(size_t bytes) {
    void *data;
    if (!posix_memalign(&data, CACHE_LINE, bytes)) return data;
    fprintf(stderr, "shoal: no memory for %zu bytes of kernel workspace\n", bytes);
    abort();
}

void *scratch(Purpose purpose, size_t bytes) {
    Buffer *buffers = pthread_getspecific(scratch_key);
    if (!buffers) {
        buffers = memset(allocate(sizeof(Buffer[PURPOSES])), 0, sizeof(Buffer[PURPOSES]));
        pthread_setspecific(scratch_key, buffers);
    }
    Buffer *buffer = &buffers[purpose];
    if (buffer->bytes < bytes || !buffer->data) {
        free(buffer->data);
        buffer->bytes = MAX(bytes + bytes / 4, CACHE_LINE);
        buffer->data = allocate(buffer->bytes);
    }
    return buffer->data;
}

static void free_scratch(void *buffers) {
    for (int purpose = 0; purpose < PURPOSES; purpose++) free(((Buffer *)buffers)[purpose].data);
    free(buffers);
}

static void reset_pool(void) {
    memset(&pool, 0, sizeof pool);
    pthread_mutex_init(&pool.in_use, NULL);
    Signal *signals[] = {&pool.started, &pool.finished};
    for (int i = 0; i < 2; i++) {
        pthread_mutex_init(&signals[i]->lock, NULL);
        pthread_cond_init(&signals[i]->changed, NULL);
    }
}

__attribute__((constructor)) static void set_up(void) {
    reset_pool();
    pthread_atfork(NULL, NULL, reset_pool);  // a forked child has none of the workers
    pthread_key_create(&scratch_key, free_scratch);
}
