/* The process's worker threads, and the waiting that they share with the exchange between ranks. */
#pragma once
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

/* Run task(job, begin, end) over ranges that cover [0, count), on the caller and whichever workers are awake. */
void parallel_for(int count, void (*task)(const void *job, int begin, int end), const void *job);

/* Memory of the calling thread that lasts until its next call with the same `use`. */
enum scratch_use { SCRATCH_PASS, SCRATCH_JOB, SCRATCH_TASK, SCRATCH_USES };
void *scratch(enum scratch_use use, size_t bytes);

/* A counter that threads or processes can wait on. */
struct signal { _Atomic uint32_t value, sleepers; };
void signal_raise(struct signal *signal);
/* Spin briefly, then sleep, until the value differs from `seen`. Returns 0 after `seconds` without a change. */
int signal_wait(struct signal *signal, uint32_t seen, double seconds);
