/* The rounds of examples/message_cost.rs through MPI, for callgrind to count inside MPI_Send and MPI_Recv.
 *
 * Usage: mpi_cost FILE, on two ranks. They take turns by a word in that file, so that a message is always there before
 * its receive, and no count includes waiting. */
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

enum { BALL = 1, WARM_UP = 1000, ROUNDS = 100000 };

int main(int argc, char **argv) {
    int rank, file = open(argv[1], O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, sizeof(long))) return 1;
    atomic_long *sent = mmap(NULL, sizeof *sent, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (long turn = rank, ball = 0; turn <= 2 * (WARM_UP + ROUNDS); turn += 2) {
        if (turn / 2 == WARM_UP) CALLGRIND_ZERO_STATS;
        while (turn > WARM_UP && *sent < turn) sched_yield();
        if (turn > 0) MPI_Recv(&ball, 1, MPI_LONG, !rank, BALL, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (ball++ != turn) return 1;
        if (turn < 2 * (WARM_UP + ROUNDS)) MPI_Send(&ball, 1, MPI_LONG, !rank, BALL, MPI_COMM_WORLD);
        if (turn >= WARM_UP) *sent = ball;
    }
    return MPI_Finalize();
}
