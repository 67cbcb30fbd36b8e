/* A job in which one rank has no GPU. It runs under the simulated GPU. */
#include "harness.h"

static void one_rank_has_no_gpu(void) {
    if (rank == 1) setenv("CUDA_VISIBLE_DEVICES", "", 1);
    ncclComm_t comm = world(), with_gpus;
    int device;
    void* buffer;
    OK(ncclCommCuDevice(comm, &device));
    CHECK(device == -1 && sum(comm, rank) == 3);
    OK(ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : 0, 0, &with_gpus, NULL));
    if (rank == 1) return;

    OK(ncclMemAlloc(&buffer, 64));
    INVALID(ncclBcast(buffer, 64, ncclChar, 0, comm, NULL), "since rank 1 on ");
    OK(ncclCommCuDevice(with_gpus, &device));
    CHECK(device == 0 && sum(with_gpus, rank) == 2);
    OK(ncclBcast(buffer, 64, ncclChar, 0, with_gpus, NULL));
    OK(ncclCommFinalize(with_gpus));
    OK(ncclCommDestroy(with_gpus));
    OK(ncclMemFree(buffer));
}

int main(void) { RUN(one_rank_has_no_gpu); }
