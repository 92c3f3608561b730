/* Sends, receives and probes. */

#include "rig.h"

enum { LONG = 1 << 18 };

static int *numbered(int count, int first) {
    int *numbers = malloc(count * sizeof *numbers + 1);
    for (int i = 0; i < count; i++) numbers[i] = first + i;
    return numbers;
}

static int is_numbered(const int *numbers, int count, int first) {
    while (count-- > 0)
        if (*numbers++ != first++) return 0;
    return 1;
}

CASE(every_mode_of_send_delivers_short_and_long_messages, 2) {
    int (*sends[])(const void *, int, MPI_Datatype, int, int, MPI_Comm) = {MPI_Send, MPI_Ssend, MPI_Bsend};
    int room = 2 * LONG * sizeof(int), counts[] = {0, 1, 3000, LONG};
    void *attached = malloc(room), *detached;
    MPI_Buffer_attach(attached, room);
    for (int mode = 0; mode < LENGTH(sends); mode++) {
        for (int i = 0; i < LENGTH(counts); i++) {
            int *numbers = numbered(counts[i], rank == 0 ? mode : -1);
            MPI_Status status = {.MPI_ERROR = 77};
            if (rank == 0) sends[mode](numbers, counts[i], MPI_INT, 1, i, WORLD);
            else MPI_Recv(numbers, counts[i], MPI_INT, 0, i, WORLD, &status);
            CHECK(is_numbered(numbers, counts[i], mode));
            CHECK(rank == 0 || (status.MPI_SOURCE == 0 && status.MPI_TAG == i && status.MPI_ERROR == 77));
            free(numbers);
        }
    }
    MPI_Buffer_detach(&detached, &room);
    CHECK(detached == attached && room == 2 * LONG * sizeof(int));
    free(attached);
}

CASE(wildcards_report_the_source_and_the_tag, 3) {
    MPI_Status status;
    int value = rank, seen = 0;
    if (rank > 0) MPI_Send(&value, 1, MPI_INT, 0, INT32_MAX - rank, WORLD);
    for (int i = 1; rank == 0 && i < size; i++) {
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_SOURCE == value && status.MPI_TAG == INT32_MAX - value);
        seen |= 1 << value;
    }
    CHECK(seen == (rank == 0 ? 6 : 0));
}

CASE(communicators_do_not_see_each_others_messages, 1) {
    int one = 1, two = 2, got, is_there;
    MPI_Send(&one, 1, MPI_INT, 0, 5, MPI_COMM_SELF);
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &is_there, MPI_STATUS_IGNORE);
    CHECK(!is_there);
    MPI_Sendrecv(&two, 1, MPI_INT, 0, 5, &got, 1, MPI_INT, 0, 5, WORLD, MPI_STATUS_IGNORE);
    CHECK(got == 2);
    MPI_Recv(&got, 1, MPI_INT, 0, 5, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    CHECK(got == 1);
}

CASE(a_matched_probe_takes_its_message_out_of_matching, 2) {
    int first = 1, second = 2;
    MPI_Message message;
    MPI_Status status;
    if (rank == 0) {
        MPI_Send(&first, 1, MPI_INT, 1, 9, WORLD);
        MPI_Send(&second, 1, MPI_INT, 1, 9, WORLD);
        return;
    }
    MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
    CHECK(status.MPI_SOURCE == 0 && status.MPI_TAG == 9);
    MPI_Recv(&first, 1, MPI_INT, 0, 9, WORLD, MPI_STATUS_IGNORE);
    MPI_Mrecv(&second, 1, MPI_INT, &message, &status);
    CHECK(first == 2 && second == 1 && message == MPI_MESSAGE_NULL && status.MPI_SOURCE == 0);
    MPI_Mprobe(MPI_PROC_NULL, 0, WORLD, &message, &status);
    CHECK(message == MPI_MESSAGE_NO_PROC && status.MPI_SOURCE == MPI_PROC_NULL);
}

CASE(long_messages_go_round_a_ring_in_place, 3) {
    int *numbers = numbered(LONG, rank), next = (rank + 1) % size, last = (rank + size - 1) % size;
    MPI_Request request;
    MPI_Sendrecv_replace(numbers, LONG, MPI_INT, next, 0, last, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(is_numbered(numbers, LONG, last));
    MPI_Isendrecv_replace(numbers, LONG, MPI_INT, last, 1, next, 1, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(is_numbered(numbers, LONG, rank) && request == MPI_REQUEST_NULL);
    free(numbers);
}
