/* The caller only waits, and so can always notice an interrupt. Nor does a compiler that runs in
 * the process, as NVRTC does, depend on the size of the caller's stack. */
#include "runtime/jobs.h"

#include "base/failure.h"
#include "base/integers.h"
#include "base/interrupt.h"
#include "cpu/threads.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

enum { MOST_WORKERS = 32, STACK_BYTES = 8 << 20, LOOKS_PER_SECOND = 50, NANOSECONDS = 1000000000 };

typedef struct Queue {
    int count;
    void (*run)(void *context, int job);
    void *context;
    atomic_int next;
    atomic_int status; /* Of the first failure, which also leaves the message. */
    char message[MESSAGE_CAPACITY];
    pthread_t workers[MOST_WORKERS];
    int worker_count;
} Queue;

static void attempt_for(Queue *queue, void (*body)(void *)) {
    const balun_status status = attempt(body, queue);
    int none = BALUN_OK;
    if (status && atomic_compare_exchange_strong(&queue->status, &none, (int)status))
        snprintf(queue->message, sizeof queue->message, "%s", balun_error_message());
}

static bool has_failed(void *queue) {
    return ((Queue *)queue)->status;
}

static void take_jobs(void *context) {
    Queue *queue = context;
    for (int job; !queue->status && (job = queue->next++) < queue->count;)
        queue->run(queue->context, job);
}

static void *work(void *queue) {
    balun_set_interrupt(has_failed, queue);
    attempt_for(queue, take_jobs);
    return NULL;
}

static void start_workers(Queue *queue) {
    const int wanted = (int)min_of(min_of(processor_count(), queue->count), MOST_WORKERS);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (queue->worker_count < wanted &&
           !pthread_create(&queue->workers[queue->worker_count], &attributes, work, queue))
        queue->worker_count++;
    pthread_attr_destroy(&attributes);
}

static void await_workers(void *context) {
    Queue *queue = context;
    while (queue->worker_count) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_nsec += NANOSECONDS / LOOKS_PER_SECOND;
        until = (struct timespec){until.tv_sec + until.tv_nsec / NANOSECONDS,
                                  until.tv_nsec % NANOSECONDS};
        if (!pthread_timedjoin_np(queue->workers[queue->worker_count - 1], NULL, &until))
            queue->worker_count--;
        check_interrupt();
    }
}

void jobs_run(Arena *arena, int count, void (*run)(void *context, int job), void *context) {
    Queue *queue = NEW(arena, Queue);
    *queue = (Queue){count, run, context};
    start_workers(queue);
    if (!queue->worker_count)
        attempt_for(queue, take_jobs);
    /* An interrupt outranks a job's failure, as the caller may be holding an exception for it. */
    const balun_status interrupted = attempt(await_workers, queue);
    if (interrupted)
        queue->status = (int)interrupted;
    while (queue->worker_count)
        pthread_join(queue->workers[--queue->worker_count], NULL);
    pass_on(interrupted);
    if (queue->status)
        fail((balun_status)queue->status, "%s", queue->message);
}
