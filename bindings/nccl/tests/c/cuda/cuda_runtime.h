/* All that NVIDIA's nccl.h needs of the CUDA toolkit. */
#include <stddef.h>

typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
