/* One core's memcpy between two long buffers, printed as the other workloads' latency is. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SHORTEST = 4 << 20, LONGEST = 1 << 30, BATCHES = 5, BATCH_BYTES = 256 << 20 };

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(void) {
    /* The compiler cannot see through the pointer, so it drops no copy. */
    void *(*volatile copy)(void *, const void *, size_t) = memcpy;
    char *from = aligned_alloc(4096, LONGEST), *to = aligned_alloc(4096, LONGEST);
    if (!from || !to) return perror("memcpy"), 1;
    copy(to, memset(from, 1, LONGEST), LONGEST);
    for (size_t bytes = SHORTEST; bytes <= LONGEST; bytes *= 4) {
        size_t copies = (BATCH_BYTES + bytes - 1) / bytes;
        double samples[BATCHES];
        for (int batch = 0; batch < BATCHES; batch++) {
            double start = nanoseconds();
            for (size_t i = 0; i < copies; i++) copy(to, from, bytes);
            samples[batch] = (nanoseconds() - start) / copies;
        }
        qsort(samples, BATCHES, sizeof *samples, ascending);
        printf("latency,%zu,%.4g,ns\n", bytes, samples[BATCHES / 2]);
    }
}
