// Exchanges between ranks through shared memory of a fixed size.
//
// Data moves in rounds: each rank fills its slot, all meet, and each reads the slots that it needs.
// Rounds alternate between two sets of slots, so one meeting per round is enough.
#define _GNU_SOURCE
#include <limits.h>
#include <poll.h>
#include <string.h>
#include <time.h>
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "shoal.h"

enum { SLOT_BYTES = 256 << 10, HEADER_BYTES = 4096, SUM_BLOCK = 1024 };

typedef struct {
    _Atomic uint32_t arrivals, sleepers;
    _Atomic uint32_t failure;  // the first Status that any rank gave up with
    _Alignas(CACHE_LINE) _Atomic uint32_t meetings;
} Header;

static char *slot(const Group *group, int64_t rank) {
    return group->segment + HEADER_BYTES + (group->rounds % 2 * group->size + rank) * SLOT_BYTES;
}

static void nap(Header *header, uint32_t meetings) {
    header->sleepers++;
#ifdef __linux__
    struct timespec limit = {.tv_nsec = 20 * 1000 * 1000};
    syscall(SYS_futex, &header->meetings, FUTEX_WAIT, meetings, &limit, NULL, 0);
#else
    (void)meetings;
    nanosleep(&(struct timespec){.tv_nsec = 50 * 1000}, NULL);
#endif
    header->sleepers--;
}

static void wake_all(Header *header) {
#ifdef __linux__
    if (header->sleepers) syscall(SYS_futex, &header->meetings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
#else
    (void)header;
#endif
}

static bool any_link_is_down(const Group *group) {
    for (int i = 0; i < group->link_count; i++)
        if (poll(&(struct pollfd){.fd = group->links[i], .events = POLLHUP}, 1, 0) > 0) return true;
    return false;
}

static Status meet(const Group *group) {
    Header *header = (Header *)group->segment;
    if (header->failure) return header->failure;
    uint32_t meetings = header->meetings;
    if (++header->arrivals == group->size) {
        header->arrivals = 0;
        header->meetings++;
        wake_all(header);
        return OK;
    }
    if (spin_while_equal(&header->meetings, meetings, group->extra_spin_s)) return OK;
    for (double deadline = seconds_now() + group->timeout_s;;) {
        nap(header, meetings);
        if (header->meetings != meetings) return OK;
        Status status = header->failure;
        if (!status && any_link_is_down(group)) status = PEER_GONE;
        if (!status && seconds_now() > deadline) status = PEER_LATE;
        // Looked at again, because a peer may have met us and then left in good order.
        if (status && header->meetings == meetings) {
            header->failure = status;
            wake_all(header);
            return status;
        }
    }
}

int64_t shoal_segment_bytes(int64_t size) { return HEADER_BYTES + 2 * size * SLOT_BYTES; }

Status shoal_all_reduce(Group *group, float *x, int64_t count) {
    for (int64_t done = 0; done < count; done += SLOT_BYTES / 4, group->rounds++) {
        int64_t length = MIN(count - done, SLOT_BYTES / 4);
        memcpy(slot(group, group->rank), x + done, length * 4);
        Status status = meet(group);
        if (status) return status;
        for (int64_t start = 0; start < length; start += SUM_BLOCK) {
            int64_t block = MIN(length - start, SUM_BLOCK);
            float *restrict sum = x + done + start;
            if (group->rank != 0) memcpy(sum, (float *)slot(group, 0) + start, block * 4);
            for (int64_t rank = 1; rank < group->size; rank++) {
                const float *restrict part = (float *)slot(group, rank) + start;
                for (int64_t i = 0; i < block; i++) sum[i] += part[i];
            }
        }
    }
    return OK;
}

Status shoal_gather(Group *group, const char *own, int64_t rows, const int64_t *widths,
                    char *joined) {
    int64_t widest = 0, joined_width = 0;
    for (int64_t rank = 0; rank < group->size; rank++) {
        widest = MAX(widest, widths[rank]);
        joined_width += widths[rank];
    }
    for (int64_t done = 0; done < rows * widest; done += SLOT_BYTES, group->rounds++) {
        int64_t left = rows * widths[group->rank] - done;
        if (left > 0) memcpy(slot(group, group->rank), own + done, MIN(left, SLOT_BYTES));
        Status status = meet(group);
        if (status) return status;
        for (int64_t rank = 0, column = 0; joined && rank < group->size; column += widths[rank++]) {
            int64_t width = widths[rank], end = MIN(rows * width, done + SLOT_BYTES);
            for (int64_t at = done, length; at < end; at += length) {
                length = MIN(end - at, width - at % width);
                memcpy(joined + at / width * joined_width + column + at % width,
                       slot(group, rank) + (at - done), length);
            }
        }
    }
    return OK;
}
