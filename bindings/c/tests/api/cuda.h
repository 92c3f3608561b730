/* A program's own use of CUDA. Like CUDA's runtime, it loads the driver when it is first needed. */
#include "rig.h"

/* As in CUDA's headers, so that the compiler checks that it passes for a byway_stream. */
typedef struct CUstream_st *CUstream;

void use_gpu(int gpu);
/* New memory of the current GPU that holds a copy of some bytes, or a pattern. */
uint8_t *upload(const void *bytes, size_t len);
uint8_t *gpu_pattern(size_t len, unsigned seed);
void gpu_free(void *memory);
/* A copy on the host, which the caller frees. It waits for none of the streams of new_stream. */
uint8_t *download(const void *memory, size_t len);
int gpu_has_pattern(const void *memory, size_t len, unsigned seed);

CUstream new_stream(void);
void queue_copy(CUstream stream, void *to, const void *from, size_t len);
int is_idle(CUstream stream);
void synchronize(CUstream stream);

/* Queues work that lasts until `resume` is called. */
void stall(CUstream stream);
void resume(void);
/* Has another thread call `resume` a little later. */
void resume_soon(void);
