// Arbitrary arithmetic and control flow, in the part of C that CUDA shares. It is compiled for the CPU and, by
// NVRTC, for the simulator, and both must give the same bits. Nothing here has undefined behaviour.

#ifdef __CUDACC__
#define FUNCTION __device__ __noinline__
#else
#define FUNCTION static
#endif

typedef unsigned long long u64;
typedef long long i64;
typedef unsigned u32;

typedef struct {
    u64 seed;
    short table[13];
    unsigned char rounds;
} Settings;

typedef struct {
    u64 wide;
    float real;
    signed char small;
} Triple;

FUNCTION u64 divide(u64 a, u64 b) {
    return a / (b | 1) + (u64)((i64)a % (i64)((b >> 40) + 2)) + (u32)a / 7 + (u64)((int)b / -9) + a % 1000003;
}

FUNCTION u64 rotate(u64 a, u64 b) {
    const u32 low = (u32)a, count = b & 31;
    return (low << count | low >> (-count & 31)) ^ (u64)((i64)a >> (b & 63)) ^ (a << 17 | a >> 47);
}

FUNCTION u64 shuffle_bytes(u64 a, u64 b) {
    unsigned char bytes[16];
    for (int i = 0; i < 16; i++) bytes[i] = (unsigned char)((i < 8 ? a : b) >> i % 8 * 8);
    u64 result = 0;
    for (int i = 0; i < 8; i++) result = result << 8 | bytes[b >> 4 * i & 15];
    return result + (u64)(short)a * (u64)(signed char)b;
}

FUNCTION Triple step(Triple in, u64 other) {
    const double ratio = (double)(i64)other / ((double)(u32)in.wide + 0.5);
    Triple out = {in.wide ^ (u64)(i64)(ratio / 8), in.real / 3 + (float)ratio * 1e-9f, (signed char)(in.small + other)};
    return out;
}

FUNCTION u64 collatz(u32 value) {
    u64 steps = 0;
    for (value = value % 500 + 1; value != 1; steps++) value = value & 1 ? 3 * value + 1 : value / 2;
    return steps;
}

FUNCTION u64 mix(const Settings *settings, u32 index) {
    u64 a = settings->seed + index, b = 0x9e3779b97f4a7c15ull * index;
    Triple triple = {a, 1.5f, -3};
    for (int round = 0; round < settings->rounds; round++) {
        a = a * 6364136223846793005ull + 1442695040888963407ull;
        u64 (*const chosen)(u64, u64) = a >> 20 & 1 ? divide : a >> 21 & 1 ? rotate : shuffle_bytes;
        switch (a >> 60) {
            case 0: b += collatz((u32)b); break;
            case 1: b ^= (u64)settings->table[b % 13]; break;
            case 2: triple = step(triple, b); break;
            case 3: b = (i64)a < (i64)b ? a - b : b * 3; break;
            case 4: b += (u64)((unsigned __int128)a * b >> 64); break;
            case 5: b ^= (u64)(i64)triple.real; continue;
            case 6: b += (u64)triple.small + (triple.real > 0); // fall through
            case 7: b = b & 0xffff00000000ffffull | (a >> 13 & 0xffffffff) << 16; break;
            default: b += chosen(a, b);
        }
        a ^= b >> 7;
    }
    return a ^ b ^ triple.wide;
}

#ifdef __CUDACC__
extern "C" __global__ void sample(u64 *results, const Settings settings) {
    const u32 index = (blockIdx.x * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    results[index] = mix(&settings, index);
}

extern "C" __global__ void add(float4 *sums, const float4 *addends, u32 count) {
    for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        const float4 a = sums[i], b = addends[i];
        sums[i] = make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
    }
}
#endif
