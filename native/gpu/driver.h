/* The little of CUDA's driver API that is used, declared here so that building needs no toolkit. */
#ifndef ELBOWROOM_GPU_DRIVER_H
#define ELBOWROOM_GPU_DRIVER_H

#include <stdbool.h>
#include <stdint.h>

/* The runtime's codes are the same. */
enum {
    CUDA_OK = 0,
    CUDA_INVALID_VALUE = 1,
    CUDA_OUT_OF_MEMORY = 2
};
enum {
    LOCATION_DEVICE = 1,
    LOCATION_HOST_NUMA = 3
};
enum {
    ALLOCATION_PINNED = 1,
    ACCESS_READ_WRITE = 3,
    ATTRIBUTE_HOST_NUMA_ID = 134,
    HOST_PORTABLE_AND_MAPPED = 3
};

struct location {
    int type;
    int id;
};

struct properties {
    int type;
    int handle_types;
    struct location location;
    void *windows_only;
    uint8_t compression;
    uint8_t is_rdma_capable;
    uint8_t rest[6];
};

struct access {
    struct location location;
    int flags;
};

#define DRIVER_FUNCTIONS(X)                                                                                            \
    X(cuCtxPopCurrent_v2, (void **))                                                                                   \
    X(cuCtxPushCurrent_v2, (void *))                                                                                   \
    X(cuCtxSynchronize, (void))                                                                                        \
    X(cuDeviceCanAccessPeer, (int *, int, int))                                                                        \
    X(cuDeviceGetAttribute, (int *, int, int))                                                                         \
    X(cuDeviceGetCount, (int *))                                                                                       \
    X(cuDevicePrimaryCtxGetState, (int, unsigned *, int *))                                                            \
    X(cuDevicePrimaryCtxRelease_v2, (int))                                                                             \
    X(cuDevicePrimaryCtxRetain, (void **, int))                                                                        \
    X(cuGetProcAddress, (const char *, void **, int, uint64_t))                                                        \
    X(cuMemAddressFree, (uint64_t, uint64_t))                                                                          \
    X(cuMemAddressReserve, (uint64_t *, uint64_t, uint64_t, uint64_t, uint64_t))                                       \
    X(cuMemCreate, (uint64_t *, uint64_t, const struct properties *, uint64_t))                                        \
    X(cuMemExportToShareableHandle, (void *, uint64_t, int, uint64_t))                                                 \
    X(cuMemFreeHost, (uint64_t))                                                                                       \
    X(cuMemGetInfo_v2, (uint64_t *, uint64_t *))                                                                       \
    X(cuMemHostAlloc, (uint64_t *, uint64_t, unsigned))                                                                \
    X(cuMemMap, (uint64_t, uint64_t, uint64_t, uint64_t, uint64_t))                                                    \
    X(cuMemRelease, (uint64_t))                                                                                        \
    X(cuMemSetAccess, (uint64_t, uint64_t, const struct access *, uint64_t))                                           \
    X(cuMemUnmap, (uint64_t, uint64_t))                                                                                \
    X(cuMemcpy, (uint64_t, uint64_t, uint64_t))                                                                        \
    X(cuStreamCreate, (void **, unsigned))

struct driver {
#define DECLARE(name, parameters) int(*name) parameters;
    DRIVER_FUNCTIONS(DECLARE)
#undef DECLARE
};

extern struct driver driver;

/* False unless the process has loaded a driver that has them all. */
bool find_driver(void);

/* Makes the device's context current until leave_device. False for a device that the process does not use. */
bool enter_device(int device);
void leave_device(int device);

uint64_t free_card_bytes(int device);
/* Waits for the work on every device that the process uses. */
bool synchronize_devices(void);
/* Lets the device, and its peers that the process uses, read and write a mapped range. */
bool grant_access(uint64_t address, uint64_t size, int device);

#endif
