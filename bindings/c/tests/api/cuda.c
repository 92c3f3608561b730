#include "cuda.h"

#include <dlfcn.h>

static void *symbol(const char *name) {
    static void *driver;
    if (!driver) driver = dlopen("libcuda.so.1", RTLD_NOW);
    CHECK(driver && dlsym(driver, name));
    return dlsym(driver, name);
}

#define DRIVER(name, parameters) ((int(*) parameters)symbol(#name))
#define CUDA(name, parameters, ...) CHECK(!DRIVER(name, parameters)(__VA_ARGS__))

enum { NON_BLOCKING = 1, PORTABLE_AND_MAPPED = 3, NOT_READY = 600 };

void use_gpu(int gpu) {
    void *context;
    CUDA(cuInit, (unsigned), 0);
    CUDA(cuDeviceGet, (int *, int), &gpu, gpu);
    CUDA(cuDevicePrimaryCtxRetain, (void **, int), &context, gpu);
    CUDA(cuCtxSetCurrent, (void *), context);
}

CUstream new_stream(void) {
    CUstream stream;
    CUDA(cuStreamCreate, (CUstream *, unsigned), &stream, NON_BLOCKING);
    return stream;
}

void queue_copy(CUstream stream, void *to, const void *from, size_t len) {
    CUDA(cuMemcpyAsync, (void *, const void *, size_t, CUstream), to, from, len, stream);
}

int is_idle(CUstream stream) {
    int result = DRIVER(cuStreamQuery, (CUstream))(stream);
    CHECK(!result || result == NOT_READY);
    return !result;
}

void synchronize(CUstream stream) {
    CUDA(cuStreamSynchronize, (CUstream), stream);
}

uint8_t *upload(const void *bytes, size_t len) {
    uint8_t *memory;
    CUDA(cuMemAlloc_v2, (uint8_t **, size_t), &memory, len);
    CUDA(cuMemcpyHtoD_v2, (void *, const void *, size_t), memory, bytes, len);
    synchronize(NULL);
    return memory;
}

uint8_t *gpu_pattern(size_t len, unsigned seed) {
    uint8_t *bytes = pattern(len, seed), *memory = upload(bytes, len);
    free(bytes);
    return memory;
}

void gpu_free(void *memory) {
    CUDA(cuMemFree_v2, (void *), memory);
}

uint8_t *download(const void *memory, size_t len) {
    uint8_t *bytes = malloc(len);
    CUDA(cuMemcpyDtoH_v2, (void *, const void *, size_t), bytes, memory, len);
    return bytes;
}

int gpu_has_pattern(const void *memory, size_t len, unsigned seed) {
    uint8_t *bytes = download(memory, len);
    int is_same = has_pattern(bytes, len, seed);
    free(bytes);
    return is_same;
}

static uint32_t *resumed;

void stall(CUstream stream) {
    if (!resumed) {
        CUDA(cuMemHostAlloc, (uint32_t **, size_t, unsigned), &resumed, 4, PORTABLE_AND_MAPPED);
        *resumed = 0;
    }
    uint32_t next = __atomic_load_n(resumed, __ATOMIC_SEQ_CST) + 1;
    CUDA(cuStreamWaitValue32_v2, (CUstream, void *, uint32_t, unsigned), stream, resumed, next, 0);
}

void resume(void) {
    __atomic_fetch_add(resumed, 1, __ATOMIC_SEQ_CST);
}

static void *sleep_and_resume(void *nothing) {
    usleep(20000);
    resume();
    return nothing;
}

void resume_soon(void) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, sleep_and_resume, NULL) && !pthread_detach(thread));
}
