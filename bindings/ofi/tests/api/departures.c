/* Peers that die, and peers that close. */
#include "rig.h"

#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

/* Opens `a`, whose peer is a process that has a region under key 1 and only sleeps. */
static pid_t face_a_child(void) {
    int ends[2];
    char name[NAME_LEN];
    OK(pipe(ends));
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        b = open_side((struct wish){0});
        expose(&b, noise(8), 8, REMOTE, 1);
        EQ(write(ends[1], b.name, NAME_LEN), NAME_LEN);
        pause();
    }
    EQ(read(ends[0], name, NAME_LEN), NAME_LEN);
    a = open_side((struct wish){.counted = FI_SEND | FI_RECV | FI_READ | FI_WRITE});
    EQ(fi_av_insert(a.av, name, 1, &a.peer, 0, NULL), 1);
    return child;
}

static void signal_and_wait(pid_t child, int signal) {
    OK(kill(child, signal));
    EQ(waitpid(child, NULL, WUNTRACED), child);
}

/* Starts operations that need the peer's CPU, with contexts 1 to 6. */
static void start_every_kind(void) {
    static uint64_t word;
    struct fi_msg shared = {&(struct iovec){&word, 8}, NULL, 1, a.peer, CONTEXT(6), 0};
    OK(tsendmsg(&a, noise(LONG), LONG, 0, 1, 0));
    OK(tsendmsg(&a, "", 0, 0, 2, FI_DELIVERY_COMPLETE));
    OK(trecvmsg(&a, NULL, 0, 0, 3, 0));
    OK(fi_atomic(a.ep, &word, 1, NULL, a.peer, 0, 1, FI_UINT64, FI_SUM, CONTEXT(4)));
    OK(fi_read(a.ep, &word, 8, NULL, a.peer, 0, 2, CONTEXT(5)));
    OK(fi_recvmsg(a.ep, &shared, FI_MULTI_RECV));
}

static void expect_every_kind_to_fail(int number, const char *phrase) {
    int seen = 0;
    for (int n = 0; n < 6; n++) {
        char text[100];
        struct fi_cq_err_entry error = {.err_data = text, .err_data_size = sizeof text};
        EQ(fi_cq_sread(a.cq, &error, 1, NULL, 20000), -FI_EAVAIL);
        EQ(fi_cq_readerr(a.cq, &error, 0), 1);
        EQ(error.err, number);
        TRUE(strstr(text, phrase) && error.err_data_size == strlen(text) + 1);
        seen |= 1 << (uintptr_t)error.op_context;
    }
    EQ(seen, 0x7e);
}

CASE(a_dead_peer_fails_what_depends_on_it_and_nothing_else) {
    pid_t child = face_a_child();
    char bytes[8];
    OK(fi_read(a.ep, bytes, 8, NULL, a.peer, 0, 1, CONTEXT(7)));
    success(&a, 7, FI_RMA | FI_READ);
    TRUE(is_noise(bytes, 8));
    OK(fi_trecv(a.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, CONTEXT(8)));

    signal_and_wait(child, SIGSTOP);
    start_every_kind(), silence(&a);
    signal_and_wait(child, SIGKILL);
    expect_every_kind_to_fail(FI_ECONNRESET, "lost");
    start_every_kind();
    expect_every_kind_to_fail(FI_ECONNRESET, "lost");
    OK(fi_tinject(a.ep, "", 0, a.peer, 0));
    failure(&a, 0, FI_ECONNRESET);
    EQ(fi_cntr_readerr(a.counter), 11);

    EQ(fi_av_insert(a.av, a.name, 1, &a.peer, 0, NULL), 1);
    OK(fi_tinject(a.ep, "", 0, a.peer, 0));
    success(&a, 8, TRECV);
}

CASE(a_peer_that_died_before_its_first_use_is_unreachable) {
    signal_and_wait(face_a_child(), SIGKILL);
    start_every_kind();
    expect_every_kind_to_fail(FI_EHOSTUNREACH, "cannot connect");
}

CASE(a_dead_peers_long_message_fails_its_receive_though_the_peer_is_inserted_afterwards) {
    int ends[2];
    char name[NAME_LEN];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    pid_t child = fork();
    a = open_side((struct wish){0});
    EQ(write(ends[!child], a.name, NAME_LEN), NAME_LEN);
    EQ(read(ends[!child], name, NAME_LEN), NAME_LEN);
    EQ(fi_av_insert(a.av, name, 1, &a.peer, 0, NULL), 1);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        OK(tsendmsg(&a, noise(LONG), LONG, 1, 1, 0));
        OK(fi_tinject(a.ep, "", 0, a.peer, 2));
        pause();
    }
    OK(trecvmsg(&a, NULL, 0, 2, 2, 0));
    success(&a, 2, TRECV);
    OK(trecvmsg(&a, NULL, 0, 3, 3, 0));
    signal_and_wait(child, SIGKILL);
    failure(&a, 3, FI_ECONNRESET);
    EQ(fi_av_insert(a.av, name, 1, &a.peer, 0, NULL), 1);
    OK(trecvmsg(&a, malloc(LONG), LONG, 1, 1, 0));
    failure(&a, 1, FI_ECONNRESET);
}

CASE(a_receive_behind_a_multi_receive_buffer_sees_its_peer_die) {
    pid_t child = face_a_child();
    char bytes[100];
    OK(fi_read(a.ep, bytes, 8, NULL, a.peer, 0, 1, CONTEXT(1)));
    success(&a, 1, FI_RMA | FI_READ);
    struct fi_msg shared = {&(struct iovec){bytes, 100}, NULL, 1, FI_ADDR_UNSPEC, CONTEXT(2), 0};
    OK(fi_recvmsg(a.ep, &shared, FI_MULTI_RECV));
    OK(fi_recv(a.ep, NULL, 0, NULL, a.peer, CONTEXT(3)));
    signal_and_wait(child, SIGKILL);
    failure(&a, 3, FI_ECONNRESET), silence(&a);
}

static _Atomic int closed;

static void *close_object(void *object) {
    OK(fi_close(object));
    closed++;
    return NULL;
}

CASE(a_region_stays_open_while_an_endpoint_that_has_its_key_is_closing) {
    pid_t child = face_a_child();
    uint64_t word = 0;
    struct fid_mr *region = expose(&a, &word, 8, REMOTE, 1);
    OK(fi_read(a.ep, &word, 8, NULL, a.peer, 0, 1, CONTEXT(1)));
    success(&a, 1, FI_RMA | FI_READ);
    signal_and_wait(child, SIGSTOP);
    OK(fi_inject_atomic(a.ep, &word, 1, a.peer, 0, 1, FI_UINT64, FI_SUM));
    pthread_t threads[2];
    OK(pthread_create(&threads[0], NULL, close_object, &a.ep->fid));
    /* The counter is free once the endpoint has begun to close. */
    while (fi_close(&a.counter->fid) == -FI_EBUSY) usleep(1000);
    OK(pthread_create(&threads[1], NULL, close_object, &region->fid));
    usleep(200000);
    EQ(closed, 0);
    signal_and_wait(child, SIGKILL);
    for (int n = 0; n < 2; n++) OK(pthread_join(threads[n], NULL));
    OK(fi_close(&a.cq->fid) | fi_close(&a.av->fid));
    OK(fi_close(&a.domain->fid));
    a.info = NULL;
}

CASE(a_peer_that_closes_delivers_what_it_injected_even_to_one_that_has_yet_to_know_it) {
    a = open_side((struct wish){0}), b = open_side((struct wish){0});
    char word[5];
    EQ(fi_av_insert(a.av, b.name, 1, &a.peer, 0, NULL), 1);
    OK(fi_tinject(a.ep, "last", 5, a.peer, 0));
    /* Closing discards this, and does not wait for a receive. */
    OK(tsendmsg(&a, noise(LONG), LONG, 1, 1, 0));
    close_side(&a);
    EQ(fi_av_insert(b.av, a.name, 1, &b.peer, 0, NULL), 1);
    OK(trecvmsg(&b, word, 5, 0, 2, 0));
    success(&b, 2, TRECV);
    OK(strcmp(word, "last"));
}

CASE(what_was_injected_before_any_connection_survives_an_exit_with_nothing_closed) {
    a = open_side((struct wish){0});
    int written = 0;
    struct fid_mr *region = expose(&a, &written, sizeof written, REMOTE, 1);
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        b = open_side((struct wish){0});
        EQ(fi_av_insert(b.av, a.name, 1, &b.peer, 0, NULL), 1);
        for (int n = 0; n < 100; n++) OK(fi_tinject(b.ep, &n, sizeof n, b.peer, 0));
        OK(fi_inject_write(b.ep, &(int){7}, sizeof written, b.peer, 0, 1));
        exit(0);
    }
    int status, found;
    TRUE(waitpid(child, &status, 0) == child && status == 0);
    for (int n = 0; n < 100; n++) {
        OK(fi_trecv(a.ep, &found, sizeof found, NULL, FI_ADDR_UNSPEC, 0, 0, CONTEXT(1)));
        success(&a, 1, TRECV);
        EQ(found, n);
    }
    EQ(written, 7);
    OK(fi_close(&region->fid));
}

CASE(a_forked_child_can_close_what_it_inherited_and_can_use_none_of_it) {
    pair((struct wish){0});
    settle(&a, &b);
    pid_t child = fork();
    if (child == 0) {
        EQ(fi_tinject(a.ep, "", 0, a.peer, 0), -FI_EOPBADSTATE);
        close_side(&a), close_side(&b);
        exit(0);
    }
    int status;
    TRUE(waitpid(child, &status, 0) == child && status == 0);
    settle(&a, &b), silence(&b);
}

CASE(receives_from_a_peer_that_has_closed_wait_to_be_cancelled) {
    pair((struct wish){0});
    settle(&a, &b);
    OK(trecvmsg(&b, NULL, 0, 0, 1, 0));
    close_side(&a);
    OK(trecvmsg(&b, NULL, 0, 0, 2, 0));
    OK(trecvmsg(&b, NULL, 0, 0, 3, FI_PEEK));
    failure(&b, 3, FI_ENOMSG);
    OK(tsendmsg(&b, "", 0, 0, 4, 0));
    failure(&b, 4, FI_ENOTCONN), silence(&b);
    for (int n = 1; n <= 2; n++) {
        OK(fi_cancel(&b.ep->fid, CONTEXT(n)));
        failure(&b, n, FI_ECANCELED);
    }
}
