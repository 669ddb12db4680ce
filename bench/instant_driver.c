/* A libcuda.so.1 whose functions return at once, for timing the host's side of a call. */
#include <stdlib.h>
#include <string.h>

long calls, launches, waits, last_threads;
static long next_address = 1L << 40, freed[4096], spare; /* blocks of one size, used again */
static __thread int depth;

#define CALL(name, parameters, body) static int name parameters { calls++; body; return 0; }
CALL(any_other, (void), )
CALL(cuDriverGetVersion, (int *version), *version = 13000)
CALL(cuDeviceGetCount, (int *count), *count = 1)
CALL(cuDeviceGet, (int *device), *device = 0)
CALL(cuDeviceGetName, (char *name, int length), strncpy(name, "No GPU", length))
CALL(cuDeviceGetAttribute, (int *value, int which), *value = which == 75 ? 9 : 0) /* sm_90 */
CALL(cuDevicePrimaryCtxRetain, (long *context), *context = 1)
CALL(cuDevicePrimaryCtxGetState, (int device, int *flags, int *active), *active = 1)
CALL(cuCtxGetId, (long context, long *id), *id = context || depth)
CALL(cuCtxPushCurrent, (void), depth++)
CALL(cuCtxPopCurrent, (long *context), depth--; *context = 1)
CALL(cuCtxSetCurrent, (long context), depth = !!context)
CALL(cuCtxGetCurrent, (long *context), *context = depth > 0)
CALL(cuCtxGetDevice, (int *device), *device = 0)
CALL(cuMemGetInfo, (long *free, long *total), *free = *total = 80L << 30)
CALL(cuMemAlloc, (long *address, long size), *address = spare ? freed[--spare] : (next_address += 1L << 32))
CALL(cuMemFree, (long address), if (spare < 4096) freed[spare++] = address)
CALL(cuMemHostAlloc, (void **address, long size), *address = calloc(size, 1))
CALL(cuPointerGetAttribute, (int *ordinal), *ordinal = 0)
CALL(cuStreamIsCapturing, (long stream, int *status), *status = 0)
CALL(cuMemcpyDtoHAsync, (void *to, long source, long size), memset(to, 0, size))
CALL(cuLaunchKernel, (long f, int blocks, int y, int z, int threads), launches++; last_threads = (long)blocks * threads)
CALL(cuStreamSynchronize, (void), waits++)
CALL(cuEventSynchronize, (void), waits++)
CALL(cuCtxSynchronize, (void), waits++)

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
#define FIND(known) !strcmp(name, #known) ? (void *)known :
    *function = FIND(cuDriverGetVersion) FIND(cuDeviceGetCount) FIND(cuDeviceGet)
        FIND(cuDeviceGetName) FIND(cuDeviceGetAttribute) FIND(cuDevicePrimaryCtxRetain)
        FIND(cuDevicePrimaryCtxGetState) FIND(cuCtxGetId) FIND(cuCtxPushCurrent)
        FIND(cuCtxPopCurrent) FIND(cuCtxSetCurrent) FIND(cuCtxGetCurrent) FIND(cuCtxGetDevice)
        FIND(cuMemGetInfo) FIND(cuMemAlloc) FIND(cuMemFree)
        FIND(cuMemHostAlloc) FIND(cuPointerGetAttribute)
        FIND(cuStreamIsCapturing) FIND(cuMemcpyDtoHAsync) FIND(cuLaunchKernel)
        FIND(cuStreamSynchronize) FIND(cuEventSynchronize) FIND(cuCtxSynchronize) (void *)any_other;
    if (status) *status = 0;
    return 0;
}
