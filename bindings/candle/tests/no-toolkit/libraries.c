// Stands in for CUDA's libraries. candle makes handles for cuBLAS and cuRAND as it opens a GPU; any other
// call, or one that the simulated driver lacks, ends the program.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const HARMLESS[] = {
    "cublasCreate_v2",       "cublasSetStream_v2", "cublasDestroy_v2",
    "curandCreateGenerator", "curandSetStream",    "curandSetPseudoRandomGeneratorSeed",
    "curandDestroyGenerator",
};

static int called(const char *name) {
    for (size_t i = 0; i < sizeof HARMLESS / sizeof *HARMLESS; i++)
        if (strcmp(name, HARMLESS[i]) == 0) return 0;
    fprintf(stderr, "%s needs the CUDA toolkit\n", name);
    abort();
}

#define FUNCTION(name) int name(void) { return called(#name); }
#include "functions.h"
