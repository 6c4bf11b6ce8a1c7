/* Stands in for CUDA's driver and runtime, cuDNN and NVML, with one card. It is no evidence of what a GPU does.
 *
 * Memory is sparse files, of which a copy takes only the first word of each 2 MiB. A call that the driver's manual
 * forbids aborts. The card's figures are in the file $STAND_IN_CARD, where a test plays the neighbour. */
#include <assert.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define GRAIN (2 << 20)
#define MOST 1024
typedef uint64_t u64;

static struct {
    u64 total, neighbour, job, job_pid, lacks_host_numa;
} *card;
static struct {
    u64 size, is_on_host;
} handles[MOST]; /* by descriptor */
static struct {
    u64 address, size, handle;
} mappings[MOST];
static _Thread_local int last_error;

__attribute__((constructor)) static void open_card(void)
{
    card = mmap(NULL, sizeof *card, PROT_READ | PROT_WRITE, MAP_SHARED, open(getenv("STAND_IN_CARD"), O_RDWR), 0);
}

static u64 free_bytes(void)
{
    return card->total - card->neighbour - card->job;
}

static int mapping_of(u64 address)
{
    int i = 0;
    while (address - mappings[i].address >= mappings[i].size) {
        assert(++i < MOST);
    }
    return i;
}

int is_on_host(u64 address)
{
    return handles[mappings[mapping_of(address)].handle].is_on_host;
}

static int create(u64 *handle, u64 size, int on_host)
{
    assert(size && size % GRAIN == 0);
    if (!on_host && size > free_bytes()) {
        return 2;
    }
    *handle = memfd_create("stand-in", 0);
    assert(*handle < MOST && ftruncate(*handle, size) == 0);
    handles[*handle].size = size;
    handles[*handle].is_on_host = on_host;
    card->job += on_host ? 0 : size;
    card->job_pid = getpid();
    return 0;
}

int cuMemCreate(u64 *handle, u64 size, const int *properties, u64 flags)
{
    int on_host = properties[2] == 3;
    return on_host && card->lacks_host_numa ? 1 : create(handle, size, on_host);
}

int cuMemRelease(u64 handle)
{
    assert(handle < MOST && handles[handle].size);
    card->job -= handles[handle].is_on_host ? 0 : handles[handle].size;
    handles[handle].size = 0;
    return close(handle);
}

int cuMemAddressReserve(u64 *address, u64 size, u64 alignment, u64 wanted, u64 flags)
{
    u64 start = (u64)mmap(NULL, size + GRAIN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    *address = (start + GRAIN - 1) / GRAIN * GRAIN;
    return 0;
}

int cuMemMap(u64 address, u64 size, u64 offset, u64 handle, u64 flags)
{
    assert(handle < MOST && handles[handle].size == size && !offset);
    int vacant = 0;
    for (int i = 0; i < MOST; i++) {
        assert(address + size <= mappings[i].address || mappings[i].address + mappings[i].size <= address);
        vacant = mappings[i].size ? vacant : i;
    }
    mappings[vacant].address = address, mappings[vacant].size = size, mappings[vacant].handle = handle;
    return mmap((void *)address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0) == MAP_FAILED;
}

int cuMemUnmap(u64 address, u64 size)
{
    int i = mapping_of(address);
    assert(mappings[i].address == address && mappings[i].size == size);
    mappings[i].address = mappings[i].size = 0;
    return mmap((void *)address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED;
}

int cuMemcpy(u64 to, u64 from, u64 size)
{
    for (u64 done = 0; done < size; done += GRAIN) {
        *(u64 *)(to + done) = *(u64 *)(from + done);
    }
    return 0;
}

int cuMemSetAccess(u64 address, u64 size)
{
    return mprotect((void *)address, size, PROT_READ | PROT_WRITE);
}
int cuMemAddressFree(u64 address, u64 size)
{
    return munmap((void *)address, size);
}
int cuMemGetInfo_v2(u64 *left, u64 *total)
{
    return *left = free_bytes(), *total = card->total, 0;
}

static int allocate(u64 *address, u64 size, int on_host)
{
    u64 handle;
    if (create(&handle, size, on_host)) {
        return 2;
    }
    cuMemAddressReserve(address, size, 0, 0, 0);
    return cuMemMap(*address, size, 0, handle, 0) || cuMemSetAccess(*address, size);
}

int cudaFree(u64 address)
{
    u64 handle = mappings[mapping_of(address)].handle;
    return cuMemUnmap(address, handles[handle].size) || cuMemRelease(handle);
}

int cudaMalloc(u64 *address, u64 size)
{
    return last_error = allocate(address, size, 0);
}
int cuMemHostAlloc(u64 *address, u64 size)
{
    return allocate(address, size, 1);
}
int cuMemFreeHost(u64 address)
{
    return cudaFree(address);
}

int cudaGetLastError(void)
{
    int error = last_error;
    last_error = 0;
    return error;
}

int cudaGetDevice(int *device)
{
    return *device = 0;
}
int cuDeviceGetAttribute(int *value)
{
    return *value = 0;
}
int cuDeviceGetCount(int *count)
{
    return *count = 1, 0;
}
int cuDeviceGetUuid(char *uuid)
{
    return memset(uuid, 0xab, 16), 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active)
{
    return *is_active = 1, 0;
}
int cuStreamCreate(u64 *stream)
{
    return *stream = 64, 0;
}

#define SUCCEEDS(name)                                                                                                 \
    int name(void)                                                                                                     \
    {                                                                                                                  \
        return 0;                                                                                                      \
    }
SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuDeviceCanAccessPeer)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuGetProcAddress)
SUCCEEDS(cuMemExportToShareableHandle)
SUCCEEDS(cudnnBackendCreateDescriptor)
SUCCEEDS(cudnnBackendExecute)
SUCCEEDS(nvmlDeviceGetHandleByIndex_v2)
SUCCEEDS(nvmlInit_v2)

int nvmlDeviceGetCount_v2(int *count)
{
    return *count = 1, 0;
}
int nvmlDeviceGetName(void *device, char *name)
{
    return strcpy(name, "Stand-in"), 0;
}
int nvmlDeviceGetUUID(void *device, char *uuid)
{
    return strcpy(uuid, "GPU-abababab-abab-abab-abab-abababababab"), 0;
}

int nvmlDeviceGetMemoryInfo_v2(void *device, u64 *memory)
{
    memory[1] = card->total, memory[3] = free_bytes(), memory[4] = card->total - free_bytes();
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, int *count, u64 (*users)[3])
{
    *count = 0;
    if (card->job) {
        users[*count][0] = card->job_pid, users[(*count)++][1] = card->job;
    }
    if (card->neighbour) {
        users[*count][0] = 1, users[(*count)++][1] = card->neighbour;
    }
    return 0;
}
