/* Passes a number round a ring, and says which library did it. Then the last rank may end the job, by `abort CODE`,
 * `error` or `crash`, while the first waits for it and any others compute. It is also C++, and a plug-in. */

#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    static char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int rank, size, heard, len;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Sendrecv(&rank, 1, MPI_INT, (rank + 1) % size, 0, &heard, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    MPI_Get_library_version(version, &len);
    if (rank == size - 1) printf("%.5s: %d heard %d\n", version, rank, heard);
    if (argc == 1) return MPI_Finalize();

    if (rank == size - 1) {
        if (strcmp(argv[1], "abort") == 0) MPI_Abort(MPI_COMM_WORLD, atoi(argv[2]));
        if (strcmp(argv[1], "error") == 0) MPI_Send(&rank, 1, MPI_INT, size, 0, MPI_COMM_WORLD);
        raise(SIGUSR1);
    }
    if (rank == 0) MPI_Recv(&heard, 1, MPI_INT, size - 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    sleep(1000);
}
