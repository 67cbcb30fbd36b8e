/* Making, changing and ending communicators that have no GPU. */
#include "harness.h"

static void configs_of_any_age(void) {
    int version, device;
    OK(ncclGetVersion(&version));
    CHECK(version == NCCL_VERSION_CODE);

    /* The oldest config ends after `blocking`. Reading beyond it here would fault. */
    long page = sysconf(_SC_PAGESIZE);
    char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mprotect(pages + page, page, PROT_NONE) == 0);
    ncclConfig_t old = NCCL_CONFIG_INITIALIZER;
    old.size = offsetof(ncclConfig_t, minCTAs);
    old.version = NCCL_VERSION(2, 14, 3);
    struct { ncclConfig_t known; int more[9]; } future = {NCCL_CONFIG_INITIALIZER, {0}};
    future.known.size = sizeof future;
    ncclConfig_t* configs[RANKS] = {memcpy(pages + page - old.size, &old, old.size), &future.known};

    ncclComm_t comm;
    OK(ncclCommInitRankConfig(&comm, RANKS, id_from(2), rank, configs[rank]));
    OK(ncclCommCuDevice(comm, &device));
    CHECK(is_rank(comm, rank, RANKS) && device == -1 && sum(comm, rank) == 3);

    ncclUniqueId ids[2];
    EACH(i, 2) ids[i] = id_from(i);
    OK(ncclCommInitRankScalable(&comm, RANKS, rank, 2, ids, NULL));
    CHECK(sum(comm, rank) == 3);
}

static void bad_starts(void) {
    ncclUniqueId id = id_from(0), zeros = {{0}};
    ncclConfig_t blank = {0}, config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = (ncclComm_t)&id;
    config.blocking = 7;
    INVALID(ncclCommInitRank(&comm, RANKS, id, RANKS), "rank 3 is out of range");
    CHECK(comm == NULL);
    INVALID(ncclCommInitRank(&comm, 0, id, 0), "not 0");
    INVALID(ncclCommInitRank(NULL, RANKS, id, rank), "is null");
    INVALID(ncclCommInitRank(&comm, RANKS, zeros, rank), "not an id");
    INVALID(ncclCommInitRankConfig(&comm, RANKS, id, rank, &blank), "NCCL_CONFIG_INITIALIZER");
    INVALID(ncclCommInitRankConfig(&comm, RANKS, id, rank, &config), "blocking is 7");
    INVALID(ncclCommInitRankScalable(&comm, RANKS, rank, 1, NULL, NULL), "commIds is null");
    INVALID(ncclCommInitAll(&comm, 1, &rank), "there is no GPU");
    INVALID(ncclGetUniqueId(NULL), "is null");

    setenv("CCL_TIMEOUT", "2", 1);
    if (rank == 0) {
        OK(ncclGetUniqueId(&id));
        FAILS(ncclCommInitRank(&comm, 2, id, 0), ncclTimeout, "rank 1 of 2 never started");
        CHECK(comm == NULL);
    }
}

static void non_blocking(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclUniqueId id = id_from(0);
    ncclComm_t comm, child;
    /* The last rank starts only once the others have returned. */
    if (rank == 2) meet();
    CHECK(ncclCommInitRankConfig(&comm, RANKS, id, rank, &config) == ncclInProgress);
    if (rank != 2) {
        CHECK(after(comm, ncclSuccess) == ncclInProgress);
        INVALID(ncclBcast(&rank, 1, ncclInt, 0, comm, NULL), "still in progress");
        meet();
    }
    OK(after(comm, ncclInProgress));
    CHECK(ncclCommSplit(comm, 0, -rank, &child, NULL) == ncclInProgress);
    OK(after(comm, ncclInProgress));
    CHECK(is_rank(child, 2 - rank, RANKS) && sum(child, 2) == 6);
    CHECK(ncclCommFinalize(child) == ncclInProgress);
    OK(after(child, ncclInProgress));
    OK(ncclCommDestroy(child));

    OK(ncclGetUniqueId(&id));
    CHECK(ncclCommInitRankConfig(&child, 2, id, 0, &config) == ncclInProgress);
    OK(ncclCommAbort(child));
}

static void one_thread_drives_all_ranks(void) {
    ncclComm_t all[2], grouped[2], children[2][2];
    ncclUniqueId id;
    OK(ncclCommInitAll(all, 2, NULL));
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    EACH(r, 2) {
        OK(ncclCommInitRank(grouped + r, 2, id, r));
        OK(ncclCommSplit(all[r], 0, -r, &children[0][r], NULL));
        OK(ncclCommSplit(all[r], r, 0, &children[1][r], NULL));
    }
    OK(ncclGroupEnd());

    enum { N = 1 << 20 };
    static int sums[2][N], got[2];
    int sent[2] = {70, 71};
    OK(ncclGroupStart());
    EACH(r, 2) {
        CHECK(is_rank(children[0][r], 1 - r, 2) && is_rank(children[1][r], 0, 1));
        EACH(i, N) sums[r][i] = i + r;
        OK(ncclAllReduce(sums[r], sums[r], N, ncclInt, ncclSum, grouped[r], NULL));
        OK(ncclRecv(got + r, 1, ncclInt, 1 - r, all[r], NULL));
        OK(ncclSend(sent + r, 1, ncclInt, 1 - r, all[r], NULL));
        OK(ncclCommFinalize(all[r]));
    }
    OK(ncclGroupEnd());
    EACH(r, 2) {
        EACH(i, N) CHECK(sums[r][i] == 2 * i + 1);
        CHECK(got[r] == sent[1 - r]);
        FAILS(ncclBcast(got, 1, ncclInt, 0, all[r], NULL), ncclInvalidUsage, "finalized");
        INVALID(ncclCommFinalize(all[r]), "already");
        OK(ncclCommDestroy(all[r]));
        INVALID(ncclCommDestroy(all[r]), "not a live communicator");
    }
    OK(ncclCommDestroy(NULL));
}

static void split_shrink_and_grow(void) {
    ncclComm_t comm = world(), pair, small = NULL, grown;
    OK(ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : -7, -rank, &pair, NULL));
    CHECK(rank == 1 ? !pair : is_rank(pair, rank == 0, 2) && sum(pair, rank) == 2);

    int excluded = 0;
    ncclUniqueId id = {{0}};
    if (rank == excluded) {
        INVALID(ncclCommShrink(comm, &excluded, 1, &small, NULL, 0), "cannot exclude itself");
    } else {
        OK(ncclCommShrink(comm, &excluded, 1, &small, NULL, NCCL_SHRINK_DEFAULT));
        CHECK(is_rank(small, rank - 1, 2) && sum(small, rank) == 3);
        INVALID(ncclCommGrow(small, 2, NULL, -1, &grown, NULL), "cannot grow to 2");
    }
    if (rank == 2) OK(ncclCommGetUniqueId(small, &id));
    id = share(id, 2);
    OK(ncclCommGrow(small, RANKS, rank == 1 ? NULL : &id, small ? -1 : 2, &grown, NULL));
    CHECK(is_rank(grown, (rank + 2) % RANKS, RANKS) && sum(grown, 5) == 15 && sum(comm, 1) == 3);
}

static void surviving_a_death(void) {
    ncclComm_t comm = world(), small;
    int dead = 1;
    meet();
    if (rank == dead) _exit(0);
    CHECK(after(comm, ncclSuccess) == ncclRemoteError);
    CHECK(strstr(ncclGetLastError(comm), "rank 1 on ") && strstr(ncclGetLastError(comm), "died"));
    FAILS(ncclBcast(&dead, 1, ncclInt, 0, comm, NULL), ncclRemoteError, "rank 1 on ");
    OK(ncclCommShrink(comm, &dead, 1, &small, NULL, NCCL_SHRINK_ABORT));
    OK(ncclCommAbort(comm));
    CHECK(is_rank(small, rank / 2, 2) && sum(small, rank) == 2);
}

static void revoke_then_split(void) {
    ncclComm_t comm = world(), child;
    meet();
    if (rank != 0) FAILS(ncclBcast(&rank, 1, ncclInt, 0, comm, NULL), ncclRemoteError, "revoked");
    OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    OK(after(comm, ncclInProgress));
    FAILS(ncclBcast(&rank, 1, ncclInt, 0, comm, NULL), ncclInvalidUsage, "revoked");
    OK(ncclCommSplit(comm, 0, 0, &child, NULL));
    OK(ncclCommDestroy(comm));
    CHECK(sum(child, rank) == 3);
}

static void* receive_in_vain(void* comm) {
    int value;
    CHECK(ncclRecv(&value, 1, ncclInt, 1, comm, NULL) != ncclSuccess);
    return NULL;
}

static void abort_frees_another_thread(void) {
    ncclComm_t comm = world();
    meet();
    if (rank == 0) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, receive_in_vain, comm) == 0);
        usleep(200000);
        OK(ncclCommAbort(comm));
        pthread_join(thread, NULL);
    }
    meet();
}

static void an_idle_abort_spares_the_others(void) {
    ncclComm_t comm = world();
    int value = rank;
    CHECK(sum(comm, 1) == RANKS);
    if (rank == 0) OK(ncclCommAbort(comm));
    meet();
    if (rank == 0) return;
    if (rank == 1) OK(ncclSend(&value, 1, ncclInt, 2, comm, NULL));
    if (rank == 2) OK(ncclRecv(&value, 1, ncclInt, 1, comm, NULL));
    CHECK(value == 1);
}

int main(void) {
    RUN(configs_of_any_age);
    RUN(bad_starts);
    RUN(non_blocking);
    RUN(one_thread_drives_all_ranks);
    RUN(split_shrink_and_grow);
    RUN(surviving_a_death);
    RUN(revoke_then_split);
    RUN(abort_frees_another_thread);
    RUN(an_idle_abort_spares_the_others);
}
