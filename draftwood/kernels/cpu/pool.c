/* A thread pool for two processes that take turns on the same cores.
 *
 * OpenMP's workers spin for milliseconds after a region, which the drafter would pay for after each of the verifier's
 * passes, and a region waits for every thread. Here workers spin only across the gaps within a pass.
 *
 * Each thread works through a share of its own, so that it reads one long stream, and then takes from the ends of the
 * others'. So a thread that is asleep or descheduled is never waited for, unless it holds a range.
 */
#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "simd.h"

#define SPIN_SECONDS 200e-6
#define MOST_THREADS 512

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

void signal_raise(struct signal *signal) {
    signal->value++;
    if (signal->sleepers) syscall(SYS_futex, &signal->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

int signal_wait(struct signal *signal, uint32_t seen, double seconds) {
    for (double start = now(); signal->value == seen;) {
        double waited = now() - start;
        if (waited > seconds) return 0;
        if (waited < SPIN_SECONDS) {
            for (int i = 0; i < 64 && signal->value == seen; i++) _mm_pause();
        } else {
            double left = MIN(seconds - waited, 3600.0);
            struct timespec timeout = {(time_t)left, (long)((left - (time_t)left) * 1e9)};
            signal->sleepers++;
            syscall(SYS_futex, &signal->value, FUTEX_WAIT, seen, &timeout, NULL, 0);
            signal->sleepers--;
        }
    }
    return 1;
}

struct range { int begin, end; };

static struct {
    _Alignas(64) _Atomic int unfinished;
    void (*task)(const void *, int, int);
    const void *job;
    _Alignas(64) struct signal started, finished;
    _Alignas(64) pthread_mutex_t busy;
    _Atomic int threads;
    int spawned;
    struct { _Alignas(64) _Atomic struct range unclaimed; } shares[MOST_THREADS];
} pool = {.busy = PTHREAD_MUTEX_INITIALIZER, .threads = 1};

static void work(int thread) {
    int done = 0;
    for (int i = 0, threads = pool.threads; i < threads; i++) {
        _Atomic struct range *share = &pool.shares[(thread + i) % threads].unclaimed;
        for (struct range left = *share; left.begin < left.end;) {
            int size = CEIL_DIV(left.end - left.begin, 3), cut = i ? left.end - size : left.begin + size;
            struct range front = {left.begin, cut}, back = {cut, left.end}, own = i ? back : front;
            if (!atomic_compare_exchange_weak(share, &left, i ? front : back)) continue;
            /* The job cannot end before this range does, so its fields are stable from here on. */
            pool.task(pool.job, own.begin, own.end);
            done += size, left = *share;
        }
    }
    if (done && (pool.unfinished -= done) == 0) signal_raise(&pool.finished);
}

static void *worker(void *number) {
    for (;;) {
        uint32_t seen = pool.started.value;
        if ((intptr_t)number < pool.threads) work((intptr_t)number);
        signal_wait(&pool.started, seen, INFINITY);
    }
    return NULL;
}

void set_threads(int threads) {
    pthread_mutex_lock(&pool.busy);
    for (pthread_t id; pool.spawned + 1 < MIN(threads, MOST_THREADS); pool.spawned++) {
        if (pthread_create(&id, NULL, worker, (void *)(intptr_t)(pool.spawned + 1))) break;
        pthread_detach(id);
    }
    pool.threads = MIN(threads, pool.spawned + 1);
    pthread_mutex_unlock(&pool.busy);
}

void parallel_for(int count, void (*task)(const void *, int, int), const void *job) {
    /* Under the local executor a second caller may find the pool taken. */
    if (count <= 1 || pool.threads == 1 || pthread_mutex_trylock(&pool.busy)) {
        task(job, 0, count);
        return;
    }
    uint32_t seen = pool.finished.value;
    pool.task = task, pool.job = job;
    pool.unfinished = count;
    for (int64_t i = 0, threads = pool.threads; i < threads; i++) {
        struct range share = {CEIL_DIV(count * i, threads), CEIL_DIV(count * (i + 1), threads)};
        atomic_store_explicit(&pool.shares[i].unclaimed, share, memory_order_release);
    }
    signal_raise(&pool.started);
    work(0);
    signal_wait(&pool.finished, seen, INFINITY);
    pthread_mutex_unlock(&pool.busy);
}

static pthread_key_t scratch_keys[SCRATCH_USES]; /* Their destructor frees a thread's blocks when it ends. */

__attribute__((constructor)) static void create_scratch_keys(void) {
    for (int use = 0; use < SCRATCH_USES; use++) pthread_key_create(&scratch_keys[use], free);
}

void *scratch(enum scratch_use use, size_t bytes) {
    size_t *block = pthread_getspecific(scratch_keys[use]); /* Its size, then the memory from byte 64 on. */
    if (!block || *block < bytes) {
        free(block);
        size_t size = CEIL_DIV(bytes + bytes / 2, 64) * 64;
        if (!(block = aligned_alloc(64, 64 + size))) abort();
        *block = size;
        pthread_setspecific(scratch_keys[use], block);
    }
    return (char *)block + 64;
}
