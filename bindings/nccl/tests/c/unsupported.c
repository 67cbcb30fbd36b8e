/* Calls each function named on the command line, which must refuse. */
#include <dlfcn.h>

#include "harness.h"

int main(int count, char** names) {
    CHECK(count > 1);
    for (int i = 1; i < count; i++) {
        ncclResult_t (*function)(void) = (ncclResult_t(*)(void))dlsym(RTLD_DEFAULT, names[i]);
        CHECK(function);
        FAILS(function(), ncclInvalidUsage, names[i]);
        CHECK(strstr(ncclGetLastError(NULL), "unsupported"));
    }
}
