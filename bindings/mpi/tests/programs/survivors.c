/* The last of three ranks dies, having spoken only to rank 1. The others wait for any source in the way that the
 * argument names, which must fail, and then go on without it. */

#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define CHECK(condition) (void)((condition) || (fprintf(stderr, "it is false that %s\n", #condition), MPI_Abort(WORLD, 2)))

enum { SILENT, LAST_WORDS, ANSWER };

static int wait_for_anyone(const char *way, int other) {
    int flag = 0, count = 0, index, code;
    MPI_Message message;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    if (!strcmp(way, "recv")) return MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, SILENT, WORLD, statuses);
    if (!strcmp(way, "probe")) return MPI_Probe(MPI_ANY_SOURCE, SILENT, WORLD, statuses);
    if (!strcmp(way, "mprobe")) return MPI_Mprobe(MPI_ANY_SOURCE, SILENT, WORLD, &message, statuses);
    if (!strcmp(way, "iprobe")) {
        while (!(code = MPI_Iprobe(MPI_ANY_SOURCE, SILENT, WORLD, &flag, statuses)) && !flag) {}
        return code;
    }
    if (!strcmp(way, "isendrecv")) {
        MPI_Isendrecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, NULL, 0, MPI_INT, MPI_ANY_SOURCE, SILENT, WORLD, requests);
        return MPI_Wait(requests, statuses);
    }
    MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, SILENT, WORLD, &requests[1]);
    if (!strcmp(way, "wait")) return MPI_Wait(&requests[1], statuses);
    if (!strcmp(way, "testsome")) {
        while (count == 0) MPI_Testsome(1, &requests[1], &count, &index, statuses);
        return statuses[0].MPI_ERROR;
    }
    MPI_Irecv(NULL, 0, MPI_INT, other, ANSWER, WORLD, &requests[0]);
    /* The other's answer follows its own failure, so at one rank at least, the first request holds up the second. */
    CHECK(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS);
    CHECK(statuses[0].MPI_ERROR == (requests[0] == MPI_REQUEST_NULL ? MPI_SUCCESS : MPI_ERR_PENDING));
    MPI_Send(NULL, 0, MPI_INT, other, ANSWER, WORLD);
    CHECK(MPI_Wait(&requests[0], MPI_STATUS_IGNORE) == MPI_SUCCESS);
    return statuses[1].MPI_ERROR;
}

int main(int argc, char **argv) {
    int rank, heard, class;
    MPI_Group all, living;
    MPI_Comm survivors;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 2) {
        MPI_Send(&rank, 1, MPI_INT, 1, LAST_WORDS, WORLD);
        MPI_Ssend(NULL, 0, MPI_INT, 1, ANSWER, WORLD);
        raise(SIGKILL);
    }
    if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 2, ANSWER, WORLD, MPI_STATUS_IGNORE);
    if (rank == 0) usleep(50000);
    for (int round = 0; round < 2; round++) {
        MPI_Error_class(wait_for_anyone(argv[1], !rank), &class);
        CHECK(class == MPI_ERR_PROC_ABORTED);
    }
    if (rank == 1) CHECK(!MPI_Recv(&heard, 1, MPI_INT, MPI_ANY_SOURCE, LAST_WORDS, WORLD, MPI_STATUS_IGNORE) && heard == 2);

    MPI_Comm_group(WORLD, &all);
    MPI_Group_incl(all, 2, (int[]){0, 1}, &living);
    CHECK(MPI_Comm_create_group(WORLD, living, 0, &survivors) == MPI_SUCCESS);
    if (rank == 0) usleep(10000);
    CHECK(!MPI_Sendrecv(&rank, 1, MPI_INT, !rank, 0, &heard, 1, MPI_INT, MPI_ANY_SOURCE, 0, survivors, MPI_STATUS_IGNORE));
    CHECK(heard == !rank && MPI_Barrier(survivors) == MPI_SUCCESS);
    printf("rank %d went on\n", rank);
    MPI_Finalize();
}
