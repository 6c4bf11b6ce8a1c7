/* Stands between torch's allocator and CUDA, and rescues the allocator's last try.
 *
 * When a request fails, torch frees its cache and asks again, on the same thread; only then does it throw. The hooks
 * run under the allocator's lock, so they must never take the GIL. */
#include <dlfcn.h>

#include "base/hooks.h"
#include "base/patch.h"
#include "gpu/gate.h"
#include "gpu/imports.h"
#include "gpu/pieces.h"
#include "gpu/state.h"

#define CUDNN_CONVOLUTION_DESCRIPTOR 1
#define LARGEST_BENCHMARK_WORKSPACE (64 * MIB) /* enough for some plan to run, and too little to time them all */

static struct dl_phdr_info allocator;

static struct {
    int (*cudaMalloc)(uint64_t *, uint64_t);
    int (*cudaFree)(uint64_t);
    int (*cudaGetDevice)(int *);
    int (*cudaGetLastError)(void);
    int (*cudnnBackendCreateDescriptor)(int, void **);
    int (*cudnnBackendExecute)(void *, void *, void *);
} real;

static _Thread_local uint64_t failed_block_size;
/* A request for an expandable segment takes many pages, and may map them in several runs. */
static _Thread_local enum {
    FIRST_TRY,
    RETRYING,
    RETRY_HAS_MAPPED
} page_request;
static _Thread_local uint64_t lacking_page_bytes; /* of that request, so far */
static _Thread_local bool is_choosing_convolution;

static bool may_use_host(uint64_t size)
{
    if (!state.may_rescue) {
        state.refusal = REFUSED_NOT_ALLOWED;
        return false;
    }
    /* cuDNN answers an error with a leaner plan. A job that has been rescued before gets the plan of a roomy run. */
    bool is_search = state.is_benchmarking && size > LARGEST_BENCHMARK_WORKSPACE;
    if (is_choosing_convolution && (!state.rescues || is_search)) {
        state.refusal = REFUSED_WORKSPACE;
        state.refused_workspaces++;
        return false;
    }
    return true;
}

static void note_rescue(int device)
{
    state.device = device;
    state.is_short = true;
    state.refusal = REFUSED_NOTHING;
    state.rescues++;
}

static int current_device(void)
{
    int device = 0;
    real.cudaGetDevice(&device);
    return device;
}

static bool is_making_pieces(void)
{
    return state.is_short && state.may_rescue;
}

static int hook_malloc(uint64_t *address, uint64_t size)
{
    bool is_retry = failed_block_size == size;
    failed_block_size = 0;
    int result;
    if (is_making_pieces()) {
        *address = make_block(size, current_device(), SPARE_CARD);
        result = *address ? CUDA_OK : CUDA_OUT_OF_MEMORY;
    } else {
        result = real.cudaMalloc(address, size);
    }
    if (result != CUDA_OUT_OF_MEMORY) {
        return result;
    }
    if (!is_retry) {
        failed_block_size = size;
        return result;
    }
    if (!may_use_host(size)) {
        return result;
    }
    *address = make_block(size, current_device(), SPARE_CARD_THEN_HOST);
    if (!*address) {
        return real.cudaMalloc(address, size); /* the card's reserve may yet do */
    }
    note_rescue(current_device());
    real.cudaGetLastError(); /* clears it, or the next kernel would be blamed */
    return CUDA_OK;
}

static int hook_free(uint64_t address)
{
    return free_block(address) ? CUDA_OK : real.cudaFree(address);
}

static int hook_get_device(int *device)
{
    if (page_request == RETRY_HAS_MAPPED) { /* the allocator has returned */
        page_request = FIRST_TRY;
    }
    pass_gate();
    return real.cudaGetDevice(device);
}

static int hook_create(uint64_t *handle, uint64_t size, const struct properties *properties, uint64_t flags)
{
    /* Symmetric memory calls through the same table, and hands its handles to calls that are not hooked. */
    bool is_for_segment = object_contains(&allocator, (uintptr_t)__builtin_return_address(0));
    if (!is_for_segment || properties->location.type != LOCATION_DEVICE) {
        return driver.cuMemCreate(handle, size, properties, flags);
    }
    bool is_retry = page_request != FIRST_TRY;
    int result;
    if (is_making_pieces() || (is_retry && state.may_rescue)) {
        *handle = make_page(size, properties, state.is_short ? SPARE_CARD : WHOLE_CARD);
        result = *handle ? CUDA_OK : CUDA_OUT_OF_MEMORY;
    } else {
        result = driver.cuMemCreate(handle, size, properties, flags);
    }
    if (result != CUDA_OUT_OF_MEMORY) {
        return result;
    }
    if (!is_retry) {
        page_request = RETRYING;
        lacking_page_bytes = 0;
        return result;
    }
    lacking_page_bytes += size;
    *handle = may_use_host(lacking_page_bytes) ? make_page(size, properties, SPARE_CARD_THEN_HOST) : 0;
    if (!*handle) {
        page_request = FIRST_TRY;
        return result;
    }
    note_rescue(properties->location.id);
    return CUDA_OK;
}

static int hook_map(uint64_t address, uint64_t size, uint64_t offset, uint64_t handle, uint64_t flags)
{
    if (page_request == RETRYING) {
        page_request = RETRY_HAS_MAPPED;
    }
    return is_page(handle) ? map_page(handle, address) : driver.cuMemMap(address, size, offset, handle, flags);
}

static int hook_unmap(uint64_t address, uint64_t size)
{
    return unmap_pages(address, size) ? CUDA_OK : driver.cuMemUnmap(address, size);
}

static int hook_release(uint64_t handle)
{
    if (!is_page(handle)) {
        return driver.cuMemRelease(handle);
    }
    release_page(handle);
    return CUDA_OK;
}

static int hook_export(void *shared, uint64_t handle, int type, uint64_t flags)
{
    uint64_t own = is_page(handle) ? share_page(handle) : handle;
    return own ? driver.cuMemExportToShareableHandle(shared, own, type, flags) : CUDA_INVALID_VALUE;
}

/* torch describes a convolution only when it has no plan for it, and then allocates nothing but workspaces until one
 * runs. */
static int hook_describe(int type, void **descriptor)
{
    is_choosing_convolution |= type == CUDNN_CONVOLUTION_DESCRIPTOR;
    return real.cudnnBackendCreateDescriptor(type, descriptor);
}

static int hook_execute(void *handle, void *plan, void *operands)
{
    is_choosing_convolution = false;
    return real.cudnnBackendExecute(handle, plan, operands);
}

/* torch looks a driver function up once, with dlsym or through the runtime, and keeps it in a table. */
static void redirect_driver_call(const char *name, void *exported, void *hook)
{
    void *looked_up = NULL;
    driver.cuGetProcAddress(name, &looked_up, 12000, 0);
    redirect_pointers(&allocator, exported, hook);
    redirect_pointers(&allocator, looked_up, hook);
}

/* For injob/gpu_library.py. */

#define REDIRECT(library, name, hook) redirect_import(library, #name, hook, &real.name)
#define REDIRECT_DRIVER(name, hook) redirect_driver_call(#name, driver.name, hook)

/* NULL if this torch cannot be hooked. Its table of driver functions is filled once it has an expandable segment. */
EXPORT struct gpu_state *elbowroom_gpu_attach(int64_t *board, int slot)
{
    if (!find_driver() || !find_library("libc10_cuda.so", &allocator)) {
        return NULL;
    }
    use_board(board, slot);
    real.cudaGetLastError = dlsym(dlopen(allocator.dlpi_name, RTLD_LAZY | RTLD_NOLOAD), "cudaGetLastError");
    bool is_hooked = real.cudaGetLastError && REDIRECT(&allocator, cudaGetDevice, hook_get_device) &&
                     REDIRECT(&allocator, cudaFree, hook_free) && REDIRECT(&allocator, cudaMalloc, hook_malloc);
    if (!is_hooked) {
        return NULL;
    }
    REDIRECT_DRIVER(cuMemRelease, hook_release);
    REDIRECT_DRIVER(cuMemUnmap, hook_unmap);
    REDIRECT_DRIVER(cuMemMap, hook_map);
    REDIRECT_DRIVER(cuMemExportToShareableHandle, hook_export);
    REDIRECT_DRIVER(cuMemCreate, hook_create);
    struct dl_phdr_info operators;
    if (find_library("libtorch_cuda.so", &operators) && REDIRECT(&operators, cudnnBackendExecute, hook_execute)) {
        REDIRECT(&operators, cudnnBackendCreateDescriptor, hook_describe);
    }
    return &state;
}

EXPORT uint64_t elbowroom_gpu_arrange(const struct range *cold, uint64_t count)
{
    return arrange_pieces(cold, count);
}

EXPORT uint64_t elbowroom_gpu_free_bytes(int device)
{
    return free_card_bytes(device);
}

/* A stream that is not from torch's pool, and so is never handed to the job. */
EXPORT void *elbowroom_gpu_new_stream(int device)
{
    void *stream = NULL;
    if (enter_device(device)) {
        driver.cuStreamCreate(&stream, 0);
        leave_device(device);
    }
    return stream;
}
