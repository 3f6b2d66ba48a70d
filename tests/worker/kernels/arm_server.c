// Runs the kernels' calls for arm_bridge.py, under qemu-user.
//
// Arguments point into the caller's memory, which it lends as a file. Touching such a page faults,
// and the handler maps a copy at the same address. What has changed goes back when the call ends.
#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shoal.h"

enum { PAGE = 4096, MOST_PAGES = 1 << 14 };

typedef int64_t I;
typedef I Routine(I, I, I, I, I, I, I, I, I, I, float);  // floats have registers of their own

const Routines *shoal_routines_neon(void);

static struct {
    uint64_t *page, before[PAGE / 8];
} borrowed[MOST_PAGES];
static volatile int borrowed_count;
static int memory;

static void borrow(int signal, siginfo_t *fault, void *context) {
    uint64_t *page = (uint64_t *)((uintptr_t)fault->si_addr / PAGE * PAGE);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (!page || borrowed_count == MOST_PAGES) abort();
    if (mmap(page, PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) != page) abort();
    if (pread(memory, page, PAGE, (off_t)page) != PAGE) abort();
    memcpy(borrowed[borrowed_count].before, page, PAGE);
    borrowed[borrowed_count++].page = page;
}

// Only the words that differ, as the caller's other threads may have changed the rest.
static void give_back(uint64_t *page, const uint64_t *before) {
    for (int start = 0, end; start < PAGE / 8; start = end + 1) {
        for (end = start; end < PAGE / 8 && page[end] != before[end];) end++;
        const ssize_t bytes = 8 * (end - start);
        if (bytes && pwrite(memory, page + start, bytes, (off_t)(page + start)) != bytes) abort();
    }
    munmap(page, PAGE);
}

int main(int count, char **arguments) {
    if (!shoal_can_run("neon")) return 2;
    memory = atoi(arguments[1]);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = borrow, .sa_flags = SA_SIGINFO}, NULL);
    struct {
        I routine, integers[10];
        double real;
    } call;
    while (read(STDIN_FILENO, &call, sizeof call) == sizeof call) {
        Routine *routine = ((Routine *const *)shoal_routines_neon())[call.routine];
        const I *a = call.integers;
        const I result =
            routine(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], call.real);
        for (int i = 0; i < borrowed_count; i++) give_back(borrowed[i].page, borrowed[i].before);
        borrowed_count = 0;
        if (write(STDOUT_FILENO, &result, sizeof result) != sizeof result) return 1;
    }
}
