/* Stands in for libc10_cuda.so and libtorch_cuda.so: it reaches CUDA as they do, by imports and through a table. */
#include <dlfcn.h>
#include <stdint.h>

typedef uint64_t u64;
int cudaMalloc(u64 *, u64), cudaFree(u64), cudaGetDevice(int *);
int cudnnBackendCreateDescriptor(int), cudnnBackendExecute(void);

static int (*create)(u64 *, u64, const int *, u64), (*map)(u64, u64, u64, u64, u64);
static int (*unmap)(u64, u64), (*release)(u64);

void fill_table(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    create = dlsym(driver, "cuMemCreate");
    map = dlsym(driver, "cuMemMap");
    unmap = dlsym(driver, "cuMemUnmap");
    release = dlsym(driver, "cuMemRelease");
}

int call_malloc(u64 *address, u64 size)
{
    return cudaMalloc(address, size);
}
int call_free(u64 address)
{
    return cudaFree(address);
}
int call_get_device(void)
{
    return cudaGetDevice(&(int){0});
}
int call_create(u64 *handle, u64 size)
{
    return create(handle, size, (int[8]){1, 1, 1, 0}, 0);
}
int call_map(u64 address, u64 size, u64 handle)
{
    return map(address, size, 0, handle, 0);
}
int call_unmap(u64 address, u64 size)
{
    return unmap(address, size);
}
int call_release(u64 handle)
{
    return release(handle);
}
int describe_convolution(void)
{
    return cudnnBackendCreateDescriptor(1);
}
int execute_plan(void)
{
    return cudnnBackendExecute();
}

/* Another thread's operations, which add to `sum` until `stop` is set. Returns how many it made. */
int keep_adding(volatile u64 *sum, volatile int *stop)
{
    int count = 0;
    for (; !*stop; count++) {
        call_get_device();
        ++*sum;
    }
    return count;
}
