/* Requests: completing, cancelling, freeing and restarting them. */

#include <pthread.h>
#include <unistd.h>

#include "rig.h"

enum { LONG = 1 << 20 };

CASE(waitall_reports_each_request_in_its_own_status, 2) {
    int out[3] = {1, 2, 3}, in[3] = {0}, count;
    MPI_Request requests[4] = {[3] = MPI_REQUEST_NULL};
    MPI_Status statuses[4];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int tag = 0; rank == 0 && tag < 3; tag++) MPI_Send(out, 1 + tag % 2, MPI_INT, 1, tag, WORLD);
    if (rank == 0) return;
    MPI_Probe(0, 2, WORLD, MPI_STATUS_IGNORE);
    for (int tag = 0; tag < 3; tag++) MPI_Irecv(&in[tag], 1, MPI_INT, tag == 2 ? MPI_ANY_SOURCE : 0, tag, WORLD, &requests[tag]);
    CHECK(MPI_Waitall(4, requests, statuses) == MPI_ERR_IN_STATUS);
    FAILS(MPI_ERR_TRUNCATE, statuses[1].MPI_ERROR);
    for (int tag = 0; tag < 3; tag++) {
        MPI_Get_count(&statuses[tag], MPI_INT, &count);
        CHECK(in[tag] == 1 && count == 1 && statuses[tag].MPI_TAG == tag && statuses[tag].MPI_SOURCE == 0);
        CHECK(requests[tag] == MPI_REQUEST_NULL && (tag == 1 || statuses[tag].MPI_ERROR == MPI_SUCCESS));
    }
    CHECK(statuses[3].MPI_SOURCE == MPI_ANY_SOURCE && statuses[3].MPI_ERROR == MPI_SUCCESS);
}

/* The message that is cut comes whole or by rendezvous, before its receive or after, and to a plain receive or a task. */
CASE(waitall_and_testall_return_once_any_request_has_failed, 2) {
    static char bytes[LONG];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int way = 0; way < 16; way++) {
        int is_long = way & 1, is_early = way & 2, is_task = way & 4, is_test = way & 8, value = way, flag = 0, code;
        MPI_Request requests[3] = {[2] = MPI_REQUEST_NULL};
        MPI_Status statuses[3];
        if (rank == 0) {
            if (!is_early) MPI_Recv(NULL, 0, MPI_INT, 1, 2, WORLD, MPI_STATUS_IGNORE), usleep(2000);
            MPI_Send(bytes, is_long ? LONG : 2, MPI_BYTE, 1, 1, WORLD);
            MPI_Recv(NULL, 0, MPI_INT, 1, 3, WORLD, MPI_STATUS_IGNORE);
            MPI_Send(&value, 1, MPI_INT, 1, 0, WORLD);
            continue;
        }
        if (is_early) MPI_Probe(0, 1, WORLD, MPI_STATUS_IGNORE);
        value = -1;
        MPI_Irecv(&value, 1, MPI_INT, 0, 0, WORLD, &requests[0]);
        if (is_task) MPI_Isendrecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, bytes, 1, MPI_BYTE, 0, 1, WORLD, &requests[1]);
        else MPI_Irecv(bytes, 1, MPI_BYTE, 0, 1, WORLD, &requests[1]);
        if (!is_early) MPI_Send(NULL, 0, MPI_INT, 0, 2, WORLD);
        do code = is_test ? MPI_Testall(3, requests, &flag, statuses) : MPI_Waitall(3, requests, statuses);
        while (is_test && code == MPI_SUCCESS);
        CHECK(code == MPI_ERR_IN_STATUS && !flag && requests[1] == MPI_REQUEST_NULL);
        CHECK(statuses[0].MPI_ERROR == MPI_ERR_PENDING && statuses[2].MPI_ERROR == MPI_SUCCESS);
        FAILS(MPI_ERR_TRUNCATE, statuses[1].MPI_ERROR);
        MPI_Send(NULL, 0, MPI_INT, 0, 3, WORLD);
        CHECK(MPI_Waitall(3, requests, statuses) == MPI_SUCCESS && value == way);
    }
}

CASE(a_cancelled_request_does_not_cut_waitall_short, 2) {
    int value = rank, is_cancelled;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    if (rank == 0) return usleep(20000), (void)MPI_Send(&value, 1, MPI_INT, 1, 0, WORLD);
    for (int tag = 0; tag < 2; tag++) MPI_Irecv(&value, 1 - tag, MPI_INT, 0, tag, WORLD, &requests[tag]);
    MPI_Cancel(&requests[1]);
    MPI_Waitall(2, requests, statuses);
    MPI_Test_cancelled(&statuses[1], &is_cancelled);
    CHECK(value == 0 && is_cancelled);
}

CASE(tests_leave_pending_requests_alone, 1) {
    int in[2], out = 7, flag, index, count, indices[2];
    MPI_Request requests[2];
    MPI_Status status;
    for (int tag = 0; tag < 2; tag++) MPI_Irecv(&in[tag], 1, MPI_INT, 0, tag, WORLD, &requests[tag]);
    MPI_Testany(2, requests, &index, &flag, &status);
    CHECK(!flag && index == MPI_UNDEFINED);
    MPI_Ssend(&out, 1, MPI_INT, 0, 1, WORLD);
    do MPI_Request_get_status(requests[1], &flag, &status);
    while (!flag);
    MPI_Testall(2, requests, &flag, MPI_STATUSES_IGNORE);
    CHECK(!flag && status.MPI_TAG == 1 && requests[1] != MPI_REQUEST_NULL);
    MPI_Waitsome(2, requests, &count, indices, MPI_STATUSES_IGNORE);
    CHECK(count == 1 && indices[0] == 1 && in[1] == 7);
    MPI_Cancel(&requests[0]);
    MPI_Waitany(2, requests, &index, &status);
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag && index == 0);
    MPI_Testsome(2, requests, &count, indices, MPI_STATUSES_IGNORE);
    CHECK(count == MPI_UNDEFINED);
}

CASE(one_look_tells_that_a_send_to_oneself_was_cancelled, 1) {
    static char bytes[LONG];
    for (int len = 1; len <= LONG; len *= 32) {
        int is_over, is_cancelled, is_there;
        MPI_Request request;
        MPI_Status status;
        MPI_Issend(bytes, len, MPI_CHAR, 0, 0, WORLD, &request);
        MPI_Cancel(&request);
        MPI_Request_get_status(request, &is_over, &status);
        CHECK(is_over);
        MPI_Test_cancelled(&status, &is_cancelled);
        MPI_Iprobe(0, 0, WORLD, &is_there, MPI_STATUS_IGNORE);
        CHECK(is_cancelled && !is_there);
        MPI_Request_free(&request);
    }
}

CASE(one_test_completes_a_matched_receive_from_oneself, 1) {
    static char out[32 * LONG], in[32 * LONG];
    for (int len = 1; len <= 32 * LONG; len *= 32) {
        int is_over;
        MPI_Request send, receive;
        MPI_Message message;
        out[len - 1] = 7;
        MPI_Issend(out, len, MPI_CHAR, 0, 0, WORLD, &send);
        MPI_Mprobe(0, 0, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Imrecv(in, len, MPI_CHAR, &message, &receive);
        MPI_Test(&receive, &is_over, MPI_STATUS_IGNORE);
        CHECK(is_over && in[len - 1] == 7);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
    }
}

CASE(a_persistent_request_starts_again_and_again, 2) {
    int value;
    MPI_Request request;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 0) MPI_Ssend_init(&value, 1, MPI_INT, 1, 0, WORLD, &request);
    else MPI_Recv_init(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request);
    for (int round = 0; round < 100; round++) {
        value = rank == 0 ? round : -1;
        MPI_Start(&request);
        FAILS(MPI_ERR_REQUEST, MPI_Start(&request));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(value == round && request != MPI_REQUEST_NULL);
    }
    MPI_Request_free(&request);
    CHECK(request == MPI_REQUEST_NULL);
}

CASE(freed_requests_still_send_and_receive, 2) {
    static char bytes[LONG];
    MPI_Request request;
    if (rank == 0) MPI_Isend(memset(bytes, 5, LONG), LONG, MPI_BYTE, 1, 0, WORLD, &request);
    else MPI_Irecv(bytes, LONG, MPI_BYTE, 0, 0, WORLD, &request);
    MPI_Request_free(&request);
    int flag;
    while (((volatile char *)bytes)[LONG - 1] != 5 || ((volatile char *)bytes)[0] != 5)
        MPI_Iprobe(0, 1, WORLD, &flag, MPI_STATUS_IGNORE);
    CHECK(request == MPI_REQUEST_NULL);
}

CASE(a_buffered_send_needs_room, 1) {
    static char bytes[LONG], attached[LONG + MPI_BSEND_OVERHEAD];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    FAILS(MPI_ERR_BUFFER, MPI_Bsend(bytes, 1, MPI_BYTE, 0, 0, WORLD));
    MPI_Buffer_attach(attached, sizeof attached);
    for (int round = 1; round < 4; round++) {
        CHECK(MPI_Bsend(memset(bytes, round, LONG), LONG, MPI_BYTE, 0, 0, WORLD) == MPI_SUCCESS);
        FAILS(MPI_ERR_BUFFER, MPI_Bsend(memset(bytes, 0, LONG), LONG, MPI_BYTE, 0, 0, WORLD));
        MPI_Recv(bytes, LONG, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(bytes[0] == round && bytes[LONG - 1] == round);
    }
}

CASE(bad_arguments_are_refused_by_class, 1) {
    int value = 0;
    MPI_Request request = (MPI_Request)0x1234;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    FAILS(MPI_ERR_REQUEST, MPI_Wait(&request, MPI_STATUS_IGNORE));
    FAILS(MPI_ERR_BUFFER, MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_BUFFER, MPI_Send(MPI_IN_PLACE, 1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_COUNT, MPI_Recv(&value, -1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE));
    FAILS(MPI_ERR_TYPE, MPI_Send(&value, 1, MPI_DATATYPE_NULL, 0, 0, WORLD));
    FAILS(MPI_ERR_TYPE, MPI_Send(&value, 1, (MPI_Datatype)0, 0, 0, WORLD));
    FAILS(MPI_ERR_TYPE, MPI_Send(&value, 1, (MPI_Datatype)1, 0, 0, WORLD));
    CHECK(MPI_Sendrecv(NULL, 0, MPI_DATATYPE_NULL, 0, 0, NULL, 0, MPI_DATATYPE_NULL, 0, 0, WORLD, MPI_STATUS_IGNORE) == 0);
    FAILS(MPI_ERR_RANK, MPI_Isend(&value, 1, MPI_INT, 1, 0, WORLD, &request));
    FAILS(MPI_ERR_RANK, MPI_Send(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD));
    FAILS(MPI_ERR_TAG, MPI_Send(&value, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD));
    FAILS(MPI_ERR_COMM, MPI_Irecv(&value, 1, MPI_INT, 0, 0, MPI_COMM_NULL, &request));
    FAILS(MPI_ERR_ARG, MPI_Irecv(&value, 1, MPI_INT, 0, 0, WORLD, NULL));
}

static int query(void *frees, MPI_Status *status) {
    status->MPI_TAG = 40 + *(int *)frees;
    return MPI_SUCCESS;
}

static int count_free(void *frees) { return ++*(int *)frees, MPI_SUCCESS; }

static void *complete(void *request) { return MPI_Grequest_complete(*(MPI_Request *)request), NULL; }

THREADED_CASE(another_thread_completes_a_generalized_request, 1) {
    int frees = 0;
    MPI_Request request, copy;
    MPI_Status status;
    pthread_t thread;
    MPI_Grequest_start(query, count_free, NULL, &frees, &request);
    pthread_create(&thread, NULL, complete, memcpy(&copy, &request, sizeof copy));
    MPI_Wait(&request, &status);
    pthread_join(thread, NULL);
    CHECK(status.MPI_TAG == 40 && frees == 1);

    MPI_Grequest_start(query, count_free, NULL, &frees, &request);
    copy = request;
    MPI_Request_free(&request);
    CHECK(frees == 1);
    MPI_Grequest_complete(copy);
    CHECK(frees == 2);
}

static void add(void *in, void *inout, int *len, MPI_Datatype *datatype) {
    (void)datatype;
    for (int i = 0; i < *len; i++) ((int *)inout)[i] += ((int *)in)[i];
}

static void *await_sum(void *sum) { return MPI_Recv(sum, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE), NULL; }

/* Only a thread of the program's can add, and the one that has started the sum makes no call meanwhile. */
THREADED_CASE(a_thread_that_already_waits_advances_a_later_task, 2) {
    enum { MANY = 1 << 16 };
    static int value[MANY] = {1}, sum[MANY], reported;
    MPI_Op op;
    MPI_Request request;
    pthread_t thread;
    MPI_Op_create(add, 1, &op);
    if (rank == 0) pthread_create(&thread, NULL, await_sum, &reported), usleep(20000);
    if (rank == 1) usleep(40000);
    MPI_Iallreduce(value, sum, MANY, MPI_INT, op, WORLD, &request);
    if (rank == 0) pthread_join(thread, NULL);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(sum, 1, MPI_INT, 0, 0, WORLD);
    CHECK(sum[0] == 2 && (rank == 1 || reported == 2));
}

static void *exchange(void *tag) {
    for (int round = 0; round < 500; round++) {
        int value = round + rank, in;
        MPI_Request requests[2];
        MPI_Isendrecv_replace(&value, 1, MPI_INT, !rank, *(int *)tag, !rank, *(int *)tag, WORLD, &requests[0]);
        MPI_Irecv(&in, 1, MPI_INT, !rank, *(int *)tag, WORLD, &requests[1]);
        MPI_Ssend(&round, 1, MPI_INT, !rank, *(int *)tag, WORLD);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(value == round + !rank && in == round);
    }
    return NULL;
}

THREADED_CASE(threads_exchange_at_once, 2) {
    int tags[] = {0, 1, 2};
    pthread_t threads[LENGTH(tags)];
    for (int i = 0; i < LENGTH(tags); i++) pthread_create(&threads[i], NULL, exchange, &tags[i]);
    for (int i = 0; i < LENGTH(tags); i++) pthread_join(threads[i], NULL);
}
