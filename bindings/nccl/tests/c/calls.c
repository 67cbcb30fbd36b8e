/* Collectives, transfers and groups on host memory. */
#include "harness.h"

/* A share is larger than a link, so that no send completes before its receive has started. */
enum { N = 600001, ROOT = 1 };
static int input[RANKS * N], output[RANKS * N];

static int element(int of_rank, int index) { return (of_rank + 1) * (index % 1009); }
static int total(int index) { return RANKS * (RANKS + 1) / 2 * (index % 1009); }

/* Fills the input, and returns where to put the output. */
static int* prepare(int in_place) {
    EACH(i, RANKS * N) input[i] = element(rank, i);
    memset(output, 0xff, sizeof output);
    return in_place ? input : output;
}

static void collectives(void) {
    ncclComm_t comm = world();
    int own = rank * N, is_root = rank == ROOT, *out;
    EACH(in_place, 2) {
        OK(ncclAllReduce(input, out = prepare(in_place), N, ncclInt, ncclSum, comm, NULL));
        EACH(i, N) CHECK(out[i] == total(i));

        out = prepare(in_place);
        OK(ncclReduce(input, is_root ? out : NULL, N, ncclInt, ncclMax, ROOT, comm, NULL));
        if (is_root) EACH(i, N) CHECK(out[i] == element(RANKS - 1, i));

        out = prepare(in_place);
        OK(ncclBroadcast(is_root ? input : NULL, out, N, ncclInt, ROOT, comm, NULL));
        EACH(i, N) CHECK(out[i] == element(ROOT, i));

        OK(ncclReduceScatter(input, out = prepare(in_place) + own, N, ncclInt, ncclSum, comm, NULL));
        EACH(i, N) CHECK(out[i] == total(own + i));

        OK(ncclAllGather(input + own, out = prepare(in_place), N, ncclInt, comm, NULL));
        EACH(i, RANKS * N) CHECK(out[i] == element(i / N, i));

        out = prepare(in_place);
        OK(ncclGather(input + own, is_root ? out : NULL, N, ncclInt, ROOT, comm, NULL));
        if (is_root) EACH(i, RANKS * N) CHECK(out[i] == element(i / N, i));

        out = prepare(in_place) + own;
        OK(ncclScatter(is_root ? input : NULL, out, N, ncclInt, ROOT, comm, NULL));
        EACH(i, N) CHECK(out[i] == element(ROOT, own + i));

        OK(ncclAlltoAll(input, out = prepare(in_place), N, ncclInt, comm, NULL));
        EACH(i, RANKS * N) CHECK(out[i] == element(i / N, own + i % N));
    }
    OK(ncclBcast(prepare(1), N, ncclInt, ROOT, comm, (cudaStream_t) "no stream at all"));
    EACH(i, N) CHECK(input[i] == element(ROOT, i));
    OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, NULL));

    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.maxCTAs = 4;
    OK(ncclReduceConfig(input, prepare(0), N, ncclInt, ncclSum, ROOT, comm, NULL, &config));
    if (is_root) EACH(i, N) CHECK(output[i] == total(i));
    OK(ncclCommDestroy(comm));
}

static void types_and_operators(void) {
    /* The bits of two ranks' values and of their result. The third rank repeats the second. */
    const struct {
        ncclDataType_t type;
        ncclRedOp_t op;
        uint64_t first, others, result;
    } cases[] = {
        {ncclInt8, ncclMax, 0xff, 1, 1},
        {ncclUint8, ncclMax, 0xff, 1, 0xff},
        {ncclInt32, ncclMin, 0xffffffff, 1, 0xffffffff},
        {ncclUint32, ncclMin, 0xffffffff, 1, 1},
        {ncclInt64, ncclAvg, -10ull, 2, -2ull},
        {ncclUint64, ncclMax, -1ull, 1, -1ull},
        {ncclUint64, ncclProd, 1ull << 40, 4, 1ull << 44},
        /* 1 + 1 + 1 */
        {ncclFloat16, ncclSum, 0x3c00, 0x3c00, 0x4200},
        {ncclFloat32, ncclSum, 0x3f800000, 0x3f800000, 0x40400000},
        {ncclFloat64, ncclSum, 0x3ffull << 52, 0x3ffull << 52, 0x4008ull << 48},
        {ncclBfloat16, ncclSum, 0x3f80, 0x3f80, 0x4040},
        {ncclFloat8e4m3, ncclSum, 0x38, 0x38, 0x44},
        {ncclFloat8e5m2, ncclSum, 0x3c, 0x3c, 0x42},
    };
    ncclComm_t comm = world();
    EACH(i, (int)(sizeof cases / sizeof *cases)) {
        uint64_t own = rank ? cases[i].others : cases[i].first, result = 0;
        OK(ncclAllReduce(&own, &result, 1, cases[i].type, cases[i].op, comm, NULL));
        CHECK(result == cases[i].result);
    }
}

static void pre_multiplied_sums(void) {
    ncclComm_t comm = world(), other = world();
    ncclRedOp_t now, later, halves;
    int factor = rank + 1;
    OK(ncclRedOpCreatePreMulSum(&now, &factor, ncclInt, ncclScalarHostImmediate, comm));
    OK(ncclRedOpCreatePreMulSum(&later, &factor, ncclInt, ncclScalarDevice, comm));
    factor = -2;
    OK(ncclAllReduce(input, prepare(1), N, ncclInt, now, comm, NULL));
    EACH(i, N) CHECK(input[i] == (1 + 4 + 9) * (i % 1009));
    INVALID(ncclAllReduce(input, input, 1, ncclFloat, now, comm, NULL), "made for i32");
    INVALID(ncclAllReduce(input, input, 1, ncclInt, now, other, NULL), "for this communicator");

    /* The second call scales what the first has yet to write. */
    int one = 1, sum = 0, scaled = 0;
    if (rank == 0) usleep(20000);
    OK(ncclGroupStart());
    OK(ncclAllReduce(&one, &sum, 1, ncclInt, ncclSum, comm, NULL));
    OK(ncclAllReduce(&sum, &scaled, 1, ncclInt, now, comm, NULL));
    OK(ncclGroupEnd());
    CHECK(scaled == 3 * (1 + 2 + 3));

    OK(ncclGroupStart());
    OK(ncclReduceScatter(input, prepare(0), N, ncclInt, later, comm, NULL));
    OK(ncclRedOpDestroy(later, comm));
    OK(ncclGroupEnd());
    EACH(i, N) CHECK(output[i] == -2 * total(rank * N + i) && input[i] == element(rank, i));
    INVALID(ncclRedOpDestroy(later, comm), "not an operator");
    INVALID(ncclRedOpDestroy(ncclSum, comm), "not an operator");

    uint16_t half = 0x3800, twos[3] = {0x4000, 0x4000, 0x4000}, threes[3];
    OK(ncclRedOpCreatePreMulSum(&halves, &half, ncclHalf, ncclScalarHostImmediate, comm));
    OK(ncclReduce(twos, threes, 3, ncclHalf, halves, ROOT, comm, NULL));
    if (rank == ROOT) EACH(i, 3) CHECK(threes[i] == 0x4200);
}

static void nested_groups(void) {
    ncclComm_t comms[2] = {world(), world()};
    int sums[2] = {1, 10};
    prepare(0);
    OK(ncclGroupStart());
    /* Neighbours take the communicators in opposite orders. */
    EACH(i, 2) {
        int k = (i + rank) % 2;
        OK(ncclAllReduce(sums + k, sums + k, 1, ncclInt, ncclSum, comms[k], NULL));
    }
    OK(ncclGroupStart());
    EACH(peer, RANKS) OK(ncclSend(input + peer * N, N, ncclInt, peer, comms[0], NULL));
    OK(ncclGroupEnd());
    CHECK(sums[0] == 1);
    EACH(peer, RANKS) OK(ncclRecv(output + peer * N, N, ncclInt, peer, comms[0], NULL));
    OK(ncclGroupEnd());
    CHECK(sums[0] == 3 && sums[1] == 30);
    EACH(i, RANKS * N) CHECK(output[i] == element(i / N, rank * N + i % N));

    if (rank == 0) OK(ncclSend(input, N, ncclInt, 2, comms[1], NULL));
    if (rank == 2) OK(ncclRecv(input, N, ncclInt, 0, comms[1], NULL));
    if (rank == 2) EACH(i, N) CHECK(input[i] == element(0, i));
}

static void allocation_and_registration(void) {
    ncclComm_t comm = world();
    int* buffer;
    void* handle;
    OK(ncclMemAlloc((void**)&buffer, N * sizeof(int)));
    OK(ncclCommRegister(comm, buffer, N * sizeof(int), &handle));
    EACH(i, N) buffer[i] = element(rank, i);
    OK(ncclAllReduce(buffer, buffer, N, ncclInt, ncclSum, comm, NULL));
    EACH(i, N) CHECK(buffer[i] == total(i));
    OK(ncclCommDeregister(comm, handle));
    INVALID(ncclCommDeregister(comm, handle), "not registered");
    OK(ncclMemFree(buffer));
    INVALID(ncclMemFree(buffer), "not from ncclMemAlloc");
    OK(ncclMemFree(NULL));
    CHECK(ncclMemAlloc(&handle, SIZE_MAX) != ncclSuccess && !handle);
}

static void refusals_leave_it_usable(void) {
    ncclComm_t comm = world();
    int* x = input;
    INVALID(ncclAllReduce(x, x, 1, ncclInt, ncclSum, NULL, NULL), "ncclAllReduce: comm is null");
    INVALID(ncclAllReduce(NULL, x, 1, ncclInt, ncclSum, comm, NULL), "is null");
    INVALID(ncclAllReduce(x, x + 1, 2, ncclInt, ncclSum, comm, NULL), "overlap");
    INVALID(ncclAllReduce(x, x, SIZE_MAX, ncclInt, ncclSum, comm, NULL), "larger than any memory");
    INVALID(ncclAllReduce(x, x, 1, ncclNumTypes, ncclSum, comm, NULL), "12 is not");
    INVALID(ncclAllReduce(x, x, 1, ncclInt, (ncclRedOp_t)-1, comm, NULL), "-1 is not");
    INVALID(ncclBcast(x, 1, ncclInt, RANKS, comm, NULL), "root 3 is out of range");
    INVALID(ncclSend(x, 1, ncclInt, -1, comm, NULL), "peer -1 is out of range");
    INVALID(ncclRecv(NULL, 1, ncclInt, 0, comm, NULL), "is null");
    INVALID(ncclCommCount(comm, NULL), "is null");
    INVALID(ncclCommCount((ncclComm_t)x, x), "not a live communicator");
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group");

    *x = 1;
    OK(ncclGroupStart());
    OK(ncclAllReduce(x, x, 1, ncclInt, ncclSum, comm, NULL));
    INVALID(ncclSend(x, 1, ncclInt, RANKS, comm, NULL), "peer 3");
    INVALID(ncclGroupEnd(), "nothing in the group was done: peer 3");

    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    OK(ncclGroupStart());
    OK(ncclAllReduce(x, x, 1, ncclInt, ncclSum, comm, NULL));
    FAILS(ncclGroupSimulateEnd(&info), ncclInvalidUsage, "unsupported");
    FAILS(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "ncclCommSuspend");

    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.algSelection = "ring";
    FAILS(ncclAllGatherConfig(x, output, 1, ncclInt, comm, NULL, &config), ncclInvalidUsage, "algSel");
    config.forceAlgSelection = 0;
    OK(ncclAllGatherConfig(x, output, 1, ncclInt, comm, NULL, &config));
    config.launchCompletionEvent = (cudaEvent_t)x;
    FAILS(ncclAllGatherConfig(x, output, 1, ncclInt, comm, NULL, &config), ncclInvalidUsage, "Event");
    CHECK(*x == 1 && sum(comm, 1) == RANKS);
}

static void disagreement_is_named(void) {
    ncclComm_t comm = world();
    meet();
    FAILS(ncclAllReduce(input, input, rank == 2 ? 5 : 4, ncclInt, ncclSum, comm, NULL),
          ncclInvalidUsage, "rank 2");
    meet();
}

int main(void) {
    RUN(collectives);
    RUN(types_and_operators);
    RUN(pre_multiplied_sums);
    RUN(nested_groups);
    RUN(allocation_and_registration);
    RUN(refusals_leave_it_usable);
    RUN(disagreement_is_named);
}
