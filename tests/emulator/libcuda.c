/* The stand-in for NVIDIA's libcuda.so.1. Its users find every other function through this one. */
#include <string.h>

void *(*look_up)(const char *name, int version); /* set by libcuda.py */

/* cuda-core calls this as a thread ends, when Python may be gone. opskit never lets go anyway. */
static int release_primary_context(int device) { return 0; }

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    *function = strcmp(name, "cuDevicePrimaryCtxRelease") ? look_up(name, version)
                                                          : release_primary_context;
    if (status) *status = 0;
    return 0;
}
