/* HIP's pointers and streams. It runs under the simulated GPU's HIP front end. */
#include <hip/hip_runtime_api.h>

#include "harness.h"

#define HIP(call) CHECK((call) == hipSuccess)

static void sums_on_amd_gpus(void) {
    hipStream_t stream;
    void* on_gpu;
    float numbers[100];
    EACH(i, 100) numbers[i] = i * (rank + 1);
    HIP(hipSetDevice(rank));
    HIP(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
    HIP(hipMalloc(&on_gpu, sizeof numbers));
    ncclComm_t comm = world();

    HIP(hipMemcpyAsync(on_gpu, numbers, sizeof numbers, hipMemcpyHostToDevice, stream));
    OK(ncclAllReduce(on_gpu, on_gpu, 100, ncclFloat, ncclSum, comm, (cudaStream_t)stream));
    HIP(hipMemcpyAsync(numbers, on_gpu, sizeof numbers, hipMemcpyDeviceToHost, stream));
    HIP(hipStreamSynchronize(stream));
    EACH(i, 100) CHECK(numbers[i] == i * 6);

    /* The library leaves the thread's GPU and last error as they were. */
    int device;
    HIP(hipGetDevice(&device));
    CHECK(device == rank);
    HIP(hipGetLastError());
    OK(ncclCommDestroy(comm));
}

int main(void) { RUN(sums_on_amd_gpus); }
