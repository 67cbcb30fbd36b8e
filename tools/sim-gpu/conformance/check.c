// Checks the simulator against NVIDIA's own header and compiler, then prints its speed.
// Usage: check PATH/TO/sample.cu. errors.h has an ERROR(name) for each error that the simulator knows.

#include <cuda.h>
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "sample.cu"

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#define OK(call) REQUIRE((call) == 0)

static void check_constants(void) {
    const char *name;
#define ERROR(code) OK(cuGetErrorName(code, &name) || strcmp(name, #code));
#include "errors.h"
    int value;
#define ATTRIBUTE(name, expected) OK(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_##name, 0) || value != (expected))
    ATTRIBUTE(WARP_SIZE, 32);
    ATTRIBUTE(MAX_THREADS_PER_BLOCK, 1024);
    ATTRIBUTE(MULTIPROCESSOR_COUNT, 32);
    ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR, 9);
    ATTRIBUTE(UNIFIED_ADDRESSING, 1);
    ATTRIBUTE(CAN_MAP_HOST_MEMORY, 1);
    ATTRIBUTE(HOST_REGISTER_SUPPORTED, 1);
    ATTRIBUTE(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 0);
    ATTRIBUTE(MEMORY_POOLS_SUPPORTED, 1);
    ATTRIBUTE(DMA_BUF_SUPPORTED, 1);
    ATTRIBUTE(GPU_DIRECT_RDMA_SUPPORTED, 1);
    ATTRIBUTE(GPU_DIRECT_RDMA_WRITES_ORDERING, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER);
}

static CUmodule compile(const char *path, const char *option) {
    static char text[1 << 20];
    FILE *file = fopen(path, "r");
    REQUIRE(file);
    text[fread(text, 1, sizeof text - 1, file)] = 0;
    fclose(file);
    nvrtcProgram program;
    const char *options[] = {"--gpu-architecture=compute_80", "--fmad=false", "--device-int128", option};
    OK(nvrtcCreateProgram(&program, text, path, 0, NULL, NULL));
    if (nvrtcCompileProgram(program, 4, options)) {
        nvrtcGetProgramLog(program, text);
        fputs(text, stderr);
        exit(1);
    }
    size_t size;
    OK(nvrtcGetPTXSize(program, &size) || size > sizeof text || nvrtcGetPTX(program, text));
    CUmodule module;
    OK(cuModuleLoadData(&module, text));
    return module;
}

static void compare_with_cpu(CUmodule module) {
    enum { BLOCKS = 40, WIDTH = 25, HEIGHT = 3, COUNT = BLOCKS * WIDTH * HEIGHT };
    static u64 results[COUNT];
    Settings settings = {12345, {1, -2, 3, -4, 500, -600, 7, 8, -9, 10, 32767, -32768, 0}, 60};
    CUfunction kernel;
    CUdeviceptr buffer;
    OK(cuModuleGetFunction(&kernel, module, "sample") || cuMemAlloc(&buffer, sizeof results));
    OK(cuLaunchKernel(kernel, BLOCKS, 1, 1, WIDTH, HEIGHT, 1, 0, NULL, (void *[]){&buffer, &settings}, NULL));
    OK(cuMemcpyDtoH(results, buffer, sizeof results));
    for (u32 index = 0; index < COUNT; index++) REQUIRE(results[index] == mix(&settings, index));
    printf("%d threads agree with the CPU\n", COUNT);
}

// The processor time of one launch and the wait for it.
static double seconds_to_add(CUfunction add, u32 packs, int launches) {
    CUdeviceptr sums, addends;
    OK(cuMemAlloc(&sums, 16 * packs) || cuMemAlloc(&addends, 16 * packs));
    OK(cuMemsetD8(sums, 0, 16 * packs) || cuMemsetD8(addends, 0, 16 * packs) || cuCtxSynchronize());
    const clock_t start = clock();
    for (int launch = 0; launch < launches; launch++) {
        OK(cuLaunchKernel(add, 4, 1, 1, 256, 1, 1, 0, NULL, (void *[]){&sums, &addends, &packs}, NULL));
        OK(cuStreamSynchronize(NULL));
    }
    return (double)(clock() - start) / CLOCKS_PER_SEC / launches;
}

int main(int count, char **arguments) {
    REQUIRE(count == 2);
    CUcontext context;
    OK(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
    check_constants();
    compare_with_cpu(compile(arguments[1], "--generate-line-info"));
    CUfunction add;
    OK(cuModuleGetFunction(&add, compile(arguments[1], "--restrict"), "add"));
    printf("a launch of 1,024 threads: %.0f us\n", seconds_to_add(add, 1, 2000) * 1e6);
    printf("adding f32 arrays: %.0f MB/s\n", 16e-6 * (1 << 18) / seconds_to_add(add, 1 << 18, 20));
}
