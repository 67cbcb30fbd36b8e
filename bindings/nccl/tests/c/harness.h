/* Runs each case as a job of forked processes. */
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 3, CASE_SECONDS = 60 };

static int rank;
static struct {
    pthread_barrier_t barrier;
    ncclUniqueId id;
}* shared;

#define CHECK(condition)                                                                \
    do {                                                                                \
        if (!(condition)) {                                                             \
            fprintf(stderr, "%s:%d: rank %d: %s\n  last error: %s\n", __FILE__, __LINE__, \
                    rank, #condition, ncclGetLastError(NULL));                          \
            _exit(1);                                                                   \
        }                                                                               \
    } while (0)
#define OK(call) CHECK((call) == ncclSuccess)
#define FAILS(call, code, text) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), text))
#define INVALID(call, text) FAILS(call, ncclInvalidArgument, text)
#define EACH(i, count) for (int i = 0; i < (count); i++)
#define RUN(body) run(#body, body)

static inline void meet(void) { pthread_barrier_wait(&shared->barrier); }

/* The id that rank `from` passes. */
static inline ncclUniqueId share(ncclUniqueId id, int from) {
    if (rank == from) shared->id = id;
    meet();
    id = shared->id;
    meet();
    return id;
}

static inline ncclUniqueId id_from(int from) {
    ncclUniqueId id = {{0}};
    if (rank == from) OK(ncclGetUniqueId(&id));
    return share(id, from);
}

static inline ncclComm_t world(void) {
    ncclComm_t comm;
    OK(ncclCommInitRank(&comm, RANKS, id_from(0), rank));
    return comm;
}

static inline int sum(ncclComm_t comm, int value) {
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL));
    return value;
}

static inline int is_rank(ncclComm_t comm, int expected_rank, int expected_count) {
    int own, count;
    OK(ncclCommUserRank(comm, &own));
    OK(ncclCommCount(comm, &count));
    return own == expected_rank && count == expected_count;
}

/* Polls the communicator for as long as its state is `state`. */
static inline ncclResult_t after(ncclComm_t comm, ncclResult_t state) {
    for (ncclResult_t now;; usleep(1000)) {
        OK(ncclCommGetAsyncError(comm, &now));
        if (now != state) return now;
    }
}

static inline void run(const char* name, void (*body)(void)) {
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &attributes, RANKS);
    for (rank = 0; rank < RANKS; rank++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child == 0) {
            alarm(CASE_SECONDS);
            body();
            exit(0);
        }
    }
    for (int status; wait(&status) > 0;) {
        if (status != 0) {
            fprintf(stderr, "%s failed, with wait status %#x\n", name, status);
            exit(1);
        }
    }
    printf("ok %s\n", name);
    fflush(stdout);
}
