/* Collectives between ranks on one host, through memory that they all map.
 *
 * Each rank has a mailbox with two slots, used in turn. It can reach round n + 2 only after every rank has posted
 * round n + 1, and so has finished reading round n: one wait a round is enough.
 */
#include "pool.h"
#include "simd.h"

#define SLOT_BYTES (256 * 1024)

struct mailbox {
    _Alignas(64) struct signal round;
    _Alignas(64) char slots[2][SLOT_BYTES];
};

size_t mailbox_bytes(void) { return sizeof(struct mailbox); }

/* Post our bytes and wait for everyone's. Returns the slot that holds them, or -1 if a rank never came. */
static int exchange(struct mailbox *boxes, int rank, int size, const void *data, size_t bytes, double seconds) {
    uint32_t round = boxes[rank].round.value;
    memcpy(boxes[rank].slots[round % 2], data, bytes);
    signal_raise(&boxes[rank].round);
    for (int peer = 0; peer < size; peer++)
        if (!signal_wait(&boxes[peer].round, round, seconds)) return -1;
    return round % 2;
}

/* Every rank adds in rank order, so all of them get the same bits. */
int all_reduce(struct mailbox *boxes, int rank, int size, double seconds, float *data, size_t count) {
    for (size_t done = 0, n; done < count; done += n) {
        n = MIN(count - done, SLOT_BYTES / sizeof(float));
        int slot = exchange(boxes, rank, size, data + done, n * sizeof(float), seconds);
        if (slot < 0) return 0;
        memcpy(data + done, boxes[0].slots[slot], n * sizeof(float));
        for (int peer = 1; peer < size; peer++)
            for (size_t i = 0; i < n; i++) data[done + i] += ((float *)boxes[peer].slots[slot])[i];
    }
    return 1;
}

int all_gather(struct mailbox *boxes, int rank, int size, double seconds, char *out, const char *data, size_t bytes) {
    for (size_t done = 0, n; done < bytes; done += n) {
        n = MIN(bytes - done, SLOT_BYTES);
        int slot = exchange(boxes, rank, size, data + done, n, seconds);
        if (slot < 0) return 0;
        for (int peer = 0; peer < size; peer++) memcpy(out + peer * bytes + done, boxes[peer].slots[slot], n);
    }
    return 1;
}
