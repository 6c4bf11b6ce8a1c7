#include "gpu/driver.h"

#include <dlfcn.h>
#include <stddef.h>

struct driver driver;

bool find_driver(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    bool has_all = library != NULL;
#define FIND(name, parameters) has_all = has_all && (driver.name = (int(*) parameters)dlsym(library, #name)) != NULL;
    DRIVER_FUNCTIONS(FIND)
#undef FIND
    return has_all;
}

static int device_count(void)
{
    int count = 0;
    driver.cuDeviceGetCount(&count);
    return count;
}

static bool is_in_use(int device)
{
    unsigned flags;
    int is_active = 0;
    driver.cuDevicePrimaryCtxGetState(device, &flags, &is_active);
    return is_active;
}

bool enter_device(int device)
{
    void *context;
    if (!is_in_use(device) || driver.cuDevicePrimaryCtxRetain(&context, device) != CUDA_OK) {
        return false;
    }
    driver.cuCtxPushCurrent_v2(context);
    return true;
}

void leave_device(int device)
{
    void *context;
    driver.cuCtxPopCurrent_v2(&context);
    driver.cuDevicePrimaryCtxRelease_v2(device);
}

uint64_t free_card_bytes(int device)
{
    uint64_t free_bytes = 0;
    uint64_t total_bytes;
    if (enter_device(device)) {
        driver.cuMemGetInfo_v2(&free_bytes, &total_bytes);
        leave_device(device);
    }
    return free_bytes;
}

bool synchronize_devices(void)
{
    bool is_well = true;
    for (int device = 0; device < device_count(); device++) {
        if (enter_device(device)) {
            is_well &= driver.cuCtxSynchronize() == CUDA_OK;
            leave_device(device);
        }
    }
    return is_well;
}

static bool grant_to(uint64_t address, uint64_t size, int device)
{
    struct access access = {{LOCATION_DEVICE, device}, ACCESS_READ_WRITE};
    return driver.cuMemSetAccess(address, size, &access, 1) == CUDA_OK;
}

bool grant_access(uint64_t address, uint64_t size, int device)
{
    for (int peer = 0; peer < device_count(); peer++) {
        int can_reach = 0;
        if (peer != device && is_in_use(peer)) {
            driver.cuDeviceCanAccessPeer(&can_reach, peer, device);
        }
        if (can_reach) {
            grant_to(address, size, peer);
        }
    }
    return grant_to(address, size, device);
}
