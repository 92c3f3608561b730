/* Partitioned messages. */

#include "rig.h"

CASE(partitioned_requests_match_in_the_order_in_which_they_were_made, 2) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    int numbers[2][6], has_arrived;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    for (int i = 0; i < 2; i++) {
        if (rank == 0) MPI_Psend_init(numbers[i], 3, 2, MPI_INT, 1, 9, WORLD, MPI_INFO_NULL, &requests[i]);
        else MPI_Precv_init(numbers[i], 2, 3, MPI_INT, 0, 9, WORLD, MPI_INFO_NULL, &requests[i]);
    }
    FAILS(MPI_ERR_REQUEST, MPI_Pready(0, requests[0]));
    for (int round = 0; round < 2; round++) {
        MPI_Start(&requests[!rank]), MPI_Start(&requests[rank]);
        for (int i = 0; i < 2 && rank == 0; i++) MPI_Pready_list(2, (int[]){2, 0}, requests[i]);
        if (rank == 0) FAILS(MPI_ERR_ARG, MPI_Pready(2, requests[0]));
        if (rank == 0) FAILS(MPI_ERR_ARG, MPI_Pready_range(3, INT32_MAX, requests[0]));
        if (rank == 1) CHECK(!MPI_Parrived(requests[0], 0, &has_arrived) && !has_arrived);
        MPI_Barrier(WORLD);
        for (int i = 1; i >= 0 && rank == 0; i--) numbers[i][2] = 10 * round + i, MPI_Pready(1, requests[i]);
        while (rank == 1 && !has_arrived) CHECK(!MPI_Parrived(requests[1], 0, &has_arrived));
        CHECK(numbers[1][2] == 10 * round + 1 && !MPI_Waitall(2, requests, statuses) && numbers[0][2] == 10 * round);
        CHECK(rank == 0 || (statuses[1].MPI_SOURCE == 0 && statuses[1].MPI_TAG == 9));
    }
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
    FAILS(MPI_ERR_COUNT, MPI_Psend_init(numbers, 4, INT64_MAX, MPI_INT, 0, 0, WORLD, MPI_INFO_NULL, requests));
    FAILS(MPI_ERR_TAG, MPI_Precv_init(numbers, 1, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD, MPI_INFO_NULL, requests));
}
