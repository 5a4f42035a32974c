/* One pool serves the process. A caller that finds it busy runs its kernel alone, so concurrent
 * calls never start a second set of threads. A waiting thread spins for a millisecond or two, which
 * bridges the gap between kernels, and then sleeps. */
#include "cpu/threads.h"

#include "base/integers.h"

#include <dlfcn.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PATIENT_SPINS = 100000, CROWDED_SPINS = 100 };

/* A counter that threads can wait on. */
typedef struct Event {
    _Alignas(64) atomic_uint count;
    atomic_int sleepers;
} Event;

/* Happens each time that a whole team has arrived. */
typedef struct Meeting {
    _Alignas(64) atomic_int arrived;
    Event complete;
} Meeting;

typedef struct Job {
    const Sequence *sequence;
    int size, spins;
    Counter *claimed; /* Two sets, so that one is cleared while a kernel uses the other. */
    Meeting barrier, between_kernels;
} Job;

static struct Pool {
    atomic_bool busy;
    int workers;
    Job *job;
    Meeting end;
    Event start[MOST_THREADS]; /* By rank. */
} pool;

/* GCC's entry points, which the LLVM and Intel runtimes have too. */
static struct {
    void (*parallel)(void (*body)(void *), void *context, unsigned threads, unsigned flags);
    int (*rank)(void), (*size)(void), (*most)(void);
} openmp;

static atomic_bool sharing_openmp;
static bool forked;
static atomic_int chosen_count;
static int default_count, processors_at_start;
static _Thread_local Meeting *my_barrier;
static _Thread_local int my_team_size, my_spins;

static void await_change(Event *event, unsigned from, int spins) {
    for (int i = 0; i < spins && event->count == from; i++) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#else
        __asm__ volatile("isb");
#endif
    }
    while (event->count == from) {
        event->sleepers++;
        syscall(SYS_futex, &event->count, FUTEX_WAIT_PRIVATE, from, NULL);
        event->sleepers--;
    }
}

static void announce(Event *event) {
    event->count++;
    if (event->sleepers)
        syscall(SYS_futex, &event->count, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static void meet(Meeting *meeting, int size, bool waits) {
    const unsigned before = meeting->complete.count;
    if (++meeting->arrived == size) {
        meeting->arrived = 0;
        announce(&meeting->complete);
    } else if (waits) {
        await_change(&meeting->complete, before, my_spins);
    }
}

static void barrier(void) {
    meet(my_barrier, my_team_size, true);
}

static void take_part(Job *job, int rank, int size) {
    const Sequence *sequence = job->sequence;
    Counter *const sets[] = {job->claimed, job->claimed + size};
    if (size > 1) /* A thread may run a job alone in the middle of its team's. */
        my_barrier = &job->barrier, my_spins = job->spins;
    for (int i = 0; i < sequence->count; i++) {
        if (i && size > 1)
            meet(&job->between_kernels, size, true);
        sets[!(i % 2)][rank].value = 0;
        my_team_size = (int)min_of(sequence->useful(sequence->context, i), size);
        if (rank < my_team_size)
            sequence->enter(sequence->context, i,
                            &(Team){rank, my_team_size, barrier, sets[i % 2]});
    }
    my_barrier = NULL;
}

static void *work(void *start) {
    for (unsigned jobs_done = 0;; jobs_done++) {
        await_change(start, jobs_done, my_spins);
        const int size = pool.job->size;
        take_part(pool.job, (int)((Event *)start - pool.start), size);
        meet(&pool.end, size, false);
    }
    return NULL;
}

/* As many as the system allows. The host's signals are not for them. */
static void start_workers(int wanted) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    while (pool.workers < wanted &&
           !pthread_create(&thread, NULL, work, &pool.start[pool.workers + 1])) {
        pthread_detach(thread);
        pool.workers++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void run_in_pool(Job *job) {
    if (pool.workers < job->size - 1)
        start_workers(job->size - 1);
    job->size = (int)min_of(job->size, pool.workers + 1);
    pool.job = job;
    for (int rank = 1; rank < job->size; rank++)
        announce(&pool.start[rank]);
    take_part(job, 0, job->size);
    meet(&pool.end, job->size, true);
}

/* OpenMP's team is always whole, since libgomp ends the threads that a smaller one leaves out. */
static void take_part_in_openmp(void *context) {
    Job *job = context;
    const int rank = openmp.rank(), size = (int)min_of(job->size, openmp.size());
    if (rank < size)
        take_part(job, rank, size);
}

void threads_run(const Sequence *sequence) {
    int useful = 1;
    for (int i = 0; i < sequence->count; i++)
        useful = (int)max_of(useful, sequence->useful(sequence->context, i));
    Job job = {sequence, useful > 1 ? (int)min_of(useful, threads_available()) : 1};
    Counter claimed[2 * job.size];
    job.claimed = memset(claimed, 0, sizeof claimed);
    if (job.size > 1)
        job.spins = job.size <= processors_at_start ? PATIENT_SPINS : CROWDED_SPINS;
    if (job.size > 1 && sharing_openmp && !forked) {
        openmp.parallel(take_part_in_openmp, &job, 0, 0);
    } else if (job.size > 1 && !atomic_exchange(&pool.busy, true)) {
        run_in_pool(&job);
        pool.busy = false;
    } else {
        take_part(&job, 0, 1);
    }
}

int processor_count(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
}

/* A child of fork has none of the workers. GCC's OpenMP would wait for its own for ever. */
static void forget_workers(void) {
    memset(&pool, 0, sizeof pool);
    forked = true;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

static void read_defaults(void) {
    const char *setting = getenv("OMP_NUM_THREADS");
    const long asked = setting ? strtol(setting, NULL, 10) : 0;
    processors_at_start = processor_count();
    default_count = (int)min_of(asked > 0 ? asked : processors_at_start, MOST_THREADS);
}

int threads_available(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_defaults);
    const int chosen = sharing_openmp ? (int)min_of(openmp.most(), MOST_THREADS) : chosen_count;
    return chosen ? chosen : default_count;
}

void threads_set_count(int count) {
    chosen_count = count;
}

void threads_share_openmp(void) {
    *(void **)&openmp.parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    *(void **)&openmp.rank = dlsym(RTLD_DEFAULT, "omp_get_thread_num");
    *(void **)&openmp.size = dlsym(RTLD_DEFAULT, "omp_get_num_threads");
    *(void **)&openmp.most = dlsym(RTLD_DEFAULT, "omp_get_max_threads");
    sharing_openmp = openmp.parallel && openmp.rank && openmp.size && openmp.most;
}
