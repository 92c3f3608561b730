/* Cases for GPU memory, which need CUDA's driver or its stand-in. Like CUDA's runtime, they load it after MPI_Init. */

#include <dlfcn.h>

#include "../cases/rig.h"

static void *driver;
#define CUDA(name, parameters, ...) CHECK(!((int(*) parameters)dlsym(driver, #name))(__VA_ARGS__))

/* So many numbers on the GPU, which count up from `first`. */
static int *counting(int count, int first) {
    if (!driver) {
        void *context;
        CHECK(driver = dlopen("libcuda.so.1", RTLD_NOW));
        CUDA(cuInit, (unsigned), 0);
        CUDA(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
        CUDA(cuCtxSetCurrent, (void *), context);
    }
    int *memory, *numbers = malloc(count * sizeof(int));
    for (int i = 0; i < count; i++) numbers[i] = first + i;
    CUDA(cuMemAlloc_v2, (int **, size_t), &memory, count * sizeof(int));
    CUDA(cuMemcpyHtoD_v2, (void *, void *, size_t), memory, numbers, count * sizeof(int));
    free(numbers);
    return memory;
}

/* Checks each of the GPU's numbers against an expression of its index `i`. */
#define HOLDS(memory, count, ...)                                                                             \
    do {                                                                                                      \
        int *copy = malloc((count) * sizeof(int));                                                            \
        CUDA(cuMemcpyDtoH_v2, (void *, void *, size_t), copy, memory, (count) * sizeof(int));                 \
        for (int i = 0; i < (count); i++) CHECK(copy[i] == (__VA_ARGS__));                                    \
        free(copy);                                                                                           \
    } while (0)

static void swap(void *from, int sent, MPI_Datatype type, int *to, int received) {
    MPI_Request requests[2];
    MPI_Irecv(to, received, MPI_INT, !rank, 0, WORLD, &requests[0]);
    MPI_Isend(from, sent, type, !rank, 0, WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

CASE(a_driver_is_seen_that_comes_after_another_library_has_been_ruled_out, 2) {
    int own = rank, other, is_supported;
    CHECK(dlopen("libanl.so.1", RTLD_NOW));
    for (int i = 0; i < 3000; i++) swap(&own, 1, MPI_INT, &other, 1);
    int *numbers = counting(2, 10 * rank);
    if (rank == 0) MPI_Send(numbers, 2, MPI_INT, 1, 0, WORLD);
    if (rank == 1) MPI_Recv(numbers, 2, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    HOLDS(numbers, 2, i);
    MPIX_GPU_query_support(MPIX_GPU_SUPPORT_CUDA, &is_supported);
    CHECK(is_supported && MPIX_Query_cuda_support() && !MPIX_Query_hip_support() && !MPIX_Query_ze_support());
}

CASE(messages_of_any_length_and_datatype_arrive, 2) {
    enum { LONG = 1 << 18 };
    int *from = counting(2 * LONG, rank), *to = counting(LONG, 0), lengths[] = {1, 2, 1}, places[] = {5, -3, 1};
    MPI_Datatype alternate, irregular;
    swap(from, LONG, MPI_INT, to, LONG);
    HOLDS(to, LONG, !rank + i);
    MPI_Type_vector(LONG, 1, 2, MPI_INT, &alternate);
    MPI_Type_commit(&alternate);
    swap(from, 1, alternate, to, LONG);
    HOLDS(to, LONG, !rank + 2 * i);
    MPI_Type_indexed(3, lengths, places, MPI_INT, &irregular);
    MPI_Type_commit(&irregular);
    swap(from + 3, 1, irregular, to, 4);
    HOLDS(to, 4, !rank + (int[]){8, 0, 1, 4}[i]);

    int packed[4], position = 0;
    MPI_Pack(from + 3, 1, irregular, packed, sizeof packed, &position, WORLD);
    CHECK(packed[0] == rank + 8 && packed[3] == rank + 4);
    MPI_Sendrecv_replace(from, 4, MPI_INT, !rank, 0, !rank, 0, WORLD, MPI_STATUS_IGNORE);
    HOLDS(from, 4, !rank + i);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    FAILS(MPI_ERR_BUFFER, MPI_Send(to, 1 << 30, MPI_INT, !rank, 0, WORLD));
}

static void add(void *left, void *right, int *count, MPI_Datatype *type) {
    CHECK(*type == MPI_INT);
    for (int i = 0; i < *count; i++) ((int *)right)[i] += ((int *)left)[i];
}

CASE(collectives_move_and_combine, 2) {
    int *from = counting(100, rank), *to = counting(200, 0), counts[] = {2, 2}, places[] = {2, 0};
    MPI_Op ops[2] = {MPI_SUM};
    MPI_Op_create(add, 1, &ops[1]);
    for (int n = 0; n < 2; n++) {
        MPI_Allreduce(from, to, 100, MPI_INT, ops[n], WORLD);
        MPI_Reduce_local(from, to, 100, MPI_INT, ops[n]);
        HOLDS(to, 100, 3 * i + 1 + rank);
    }
    MPI_Allgather(from, 100, MPI_INT, to, 100, MPI_INT, WORLD);
    HOLDS(to, 200, i / 100 + i % 100);
    MPI_Alltoallv(from, counts, places, MPI_INT, to, counts, places, MPI_INT, WORLD);
    HOLDS(to, 4, (i < 2) + places[rank] + i % 2);
    MPI_Bcast(from, 100, MPI_INT, 1, WORLD);
    HOLDS(from, 100, 1 + i);
}

CASE(a_window_may_be_there_and_so_may_an_origin, 2) {
    int *own = counting(8, 100 * rank), *other = counting(4, 0), on_host[2] = {0};
    MPI_Win window, hosts;
    MPI_Win_create(own, 8 * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Get(other, 4, MPI_INT, !rank, 0, 4, MPI_INT, window);
    MPI_Put(own, 4, MPI_INT, !rank, 4, 4, MPI_INT, window);
    MPI_Win_fence(0, window);
    HOLDS(other, 4, 100 * !rank + i);
    HOLDS(own + 4, 4, 100 * !rank + i);
    MPI_Win_free(&window);

    MPI_Win_create(on_host, sizeof on_host, sizeof(int), MPI_INFO_NULL, WORLD, &hosts);
    MPI_Win_fence(0, hosts);
    MPI_Accumulate(own, 2, MPI_INT, !rank, 0, 2, MPI_INT, MPI_SUM, hosts);
    MPI_Win_fence(0, hosts);
    CHECK(on_host[1] == 100 * !rank + 1);
    MPI_Win_free(&hosts);
}

CASE(a_file_is_written_and_read, 1) {
    int *from = counting(100, 7), *to = counting(100, 0);
    MPI_File file;
    CHECK(!MPI_File_open(WORLD, "numbers", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file));
    CHECK(!MPI_File_write_at(file, 0, from, 100, MPI_INT, MPI_STATUS_IGNORE));
    CHECK(!MPI_File_read_at(file, 0, to, 100, MPI_INT, MPI_STATUS_IGNORE));
    HOLDS(to, 100, 7 + i);
    MPI_File_close(&file);
}
