/* An ordinary MPI program, which checks what it gets from each kind of call. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define WORLD MPI_COMM_WORLD
#define CHECK(condition)                                                                           \
    if (!(condition)) {                                                                            \
        fprintf(stderr, "rank %d, line %d: not so: %s\n", rank, __LINE__, #condition);             \
        MPI_Abort(WORLD, 1);                                                                       \
    }

enum { MOST = 300000 };
static int rank, size, next, previous;
static int *out, *in;

static void fill(int count) {
    for (int i = 0; i < count; i++) out[i] = rank * MOST + i + count, in[i] = -1;
}

static void verify(const int *found, int count, int from) {
    for (int i = 0; i < count; i++) CHECK(found[i] == from * MOST + i + count);
}

static void point_to_point(int count) {
    MPI_Request request;
    MPI_Status status;
    MPI_Message message;
    int found;
    fill(count);
    MPI_Issend(out, count, MPI_INT, next, 1, WORLD, &request);
    MPI_Recv(in, MOST, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, &status);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Get_count(&status, MPI_INT, &found);
    CHECK(found == count && status.MPI_SOURCE == previous);
    verify(in, count, previous);

    fill(count);
    MPI_Isend(out, count, MPI_INT, next, 2, WORLD, &request);
    MPI_Mprobe(previous, MPI_ANY_TAG, WORLD, &message, &status);
    MPI_Get_count(&status, MPI_INT, &found);
    CHECK(found == count && status.MPI_TAG == 2);
    MPI_Mrecv(in, count, MPI_INT, &message, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    verify(in, count, previous);
}

static void collectives(int count) {
    fill(count);
    MPI_Allreduce(out, in, count, MPI_INT, MPI_MAX, WORLD);
    verify(in, count, size - 1);
    MPI_Bcast(out, count, MPI_INT, 0, WORLD);
    verify(out, count, 0);
}

static void one_sided(int count) {
    MPI_Win window;
    int *cells = calloc(count + 1, sizeof *cells), one = 1, old;
    MPI_Win_create(cells, (count + 1) * sizeof *cells, sizeof *cells, MPI_INFO_NULL, WORLD, &window);
    fill(count);
    MPI_Win_fence(0, window);
    MPI_Put(out, count, MPI_INT, next, 1, count, MPI_INT, window);
    MPI_Accumulate(&one, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    verify(cells + 1, count, previous);
    MPI_Barrier(WORLD);

    MPI_Win_lock_all(0, window);
    MPI_Get(in, count, MPI_INT, next, 1, count, MPI_INT, window);
    MPI_Fetch_and_op(&one, &old, MPI_INT, 0, 0, MPI_SUM, window);
    MPI_Win_unlock_all(window);
    verify(in, count, rank);
    CHECK(old >= size && old < 2 * size);
    MPI_Win_free(&window);
    CHECK(cells[0] == (rank == 0 ? 2 * size : 0));
    free(cells);
}

static void cancellation(void) {
    MPI_Request request;
    MPI_Status status;
    int is_cancelled;
    MPI_Irecv(in, 1, MPI_INT, previous, 3, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &is_cancelled);
    CHECK(is_cancelled);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    next = (rank + 1) % size, previous = (rank + size - 1) % size;
    out = malloc(MOST * sizeof *out), in = malloc(MOST * sizeof *in);
    for (int count = 3; count <= MOST; count *= 10) point_to_point(count), collectives(count);
    one_sided(1), one_sided(MOST / 10);
    cancellation();
    printf("rank %d of %d is content\n", rank, size);
    return MPI_Finalize();
}
