/* Tagged messages, requests, queues and the descriptor. */
#include "rig.h"

ROLE(echo) {
    Side side = meet_parent();
    byway_status status;
    void *data;
    int result;
    while (!(result = byway_recv_alloc(side.endpoint, side.peer, 0, BYWAY_ANY_TAG, SIZE_MAX, &data,
                                       &status, FOREVER))) {
        OK(byway_send(side.endpoint, side.peer, status.tag + 1, data, status.len, FOREVER));
        free(data);
    }
    CHECK(byway_means_peer_gone(result) && !data);
    OK(byway_close(side.endpoint));
}

CASE(messages_of_every_length_cross_between_two_processes) {
    Side side;
    byway_status status;
    OK(byway_open(NULL, &side.endpoint));
    pid_t process = start("echo", &side);
    size_t lengths[] = {0, 1, 8, 4000, 70000, LONG};
    for (unsigned n = 0; n < 12; n++) {
        size_t len = lengths[n / 2];
        byway_timeout timeout = n % 2 ? FOREVER : PATIENTLY;
        uint8_t *sent = pattern(len, n), *back = malloc(len);
        OK(byway_send(side.endpoint, side.peer, n, sent, len, timeout));
        OK(byway_recv(side.endpoint, side.peer, n + 1, back, len, &status, timeout));
        CHECK(status.peer == side.peer && status.tag == n + 1 && status.len == len);
        CHECK(!status.has_data && has_pattern(back, len, n));
        free(sent), free(back);
    }
    OK(byway_close(side.endpoint));
    finish(process);
}

CASE(options_give_data_masks_and_layouts) {
    int matrix[3][2] = {{1, 2}, {3, 4}, {5, 6}}, spread[5] = {0};
    byway_layout column = {sizeof(int), 1, {{3, sizeof matrix[0]}}};
    byway_status status;
    open_pair(0);
    OK(byway_send_with(near.endpoint, near.peer, 0x105, &matrix[0][1], 5 * sizeof(int),
                       OPTIONS(byway_send_options, .flags = BYWAY_WITH_DATA | BYWAY_CONFIRMED,
                               .data = 42, .layout = &column), FOREVER));
    OK(byway_probe(far.endpoint, far.peer, 0x100, 0xff, &status, 0));
    CHECK(status.len == 3 * sizeof(int));
    GIVES(BYWAY_PENDING, byway_probe(far.endpoint, far.peer, 0x100, 0, NULL, BRIEFLY));
    OK(byway_recv_with(far.endpoint, BYWAY_ANY_PEER, 0x1ff, spread, sizeof spread,
                       OPTIONS(byway_recv_options, .ignore = 0xff, .layout = &column), &status, 0));
    CHECK(status.peer == far.peer && status.tag == 0x105 && status.has_data && status.data == 42);
    CHECK(!memcmp(spread, (int[]){2, 0, 4, 0, 6}, sizeof spread));

    byway_send_options *synchronous = OPTIONS(byway_send_options, .flags = BYWAY_SYNCHRONOUS);
    GIVES(BYWAY_ERR_TIMED_OUT, byway_send_with(near.endpoint, near.peer, 1, "", 0, synchronous, BRIEFLY));
    close_pair();
}

CASE(a_request_outlives_its_options) {
    byway_request send, receive;
    uint8_t *sent = pattern(2 * LONG, 1), *got = calloc(2, LONG);
    byway_layout *halves = malloc(sizeof *halves);
    *halves = (byway_layout){64, 1, {{LONG / 64, 128}}};
    open_pair(0);
    OK(byway_irecv(far.endpoint, far.peer, 1, got, 2 * LONG,
                   OPTIONS(byway_recv_options, .layout = halves), &receive));
    OK(byway_isend(near.endpoint, near.peer, 1, sent, 2 * LONG,
                   OPTIONS(byway_send_options, .layout = halves), &send));
    free(halves);
    OK(byway_wait(far.endpoint, receive, NULL, FOREVER));
    OK(byway_wait(near.endpoint, send, NULL, FOREVER));
    for (size_t n = 0; n < 2 * LONG; n += 61) CHECK(got[n] == (n % 128 < 64 ? sent[n] : 0));
    close_pair();
    free(sent), free(got);
}

CASE(bad_buffers_and_layouts_are_refused) {
    char bytes[16];
    open_pair(0);
    struct {
        byway_layout layout;
        const char *cause;
    } bad[] = {{{8, 1, {{2, 9}}}, "spans 17 bytes, and `buffer` has 16"},
               {{8, 1, {{2, 4}}}, "overlap"},
               {{1, 4, {{0}}}, "depth of 4"},
               {{8, 1, {{SIZE_MAX, SIZE_MAX}}}, "overflow"}};
    for (int n = 0; n < 4; n++)
        INVALID(bad[n].cause, byway_recv_with(far.endpoint, far.peer, 1, bytes, sizeof bytes,
                                              OPTIONS(byway_recv_options, .layout = &bad[n].layout),
                                              NULL, FOREVER));
    INVALID("length", byway_send(near.endpoint, near.peer, 1, bytes, (size_t)-1, FOREVER));
    INVALID("flags 0x8", byway_send_with(near.endpoint, near.peer, 1, bytes, 1,
                                         OPTIONS(byway_send_options, .flags = 8), FOREVER));
    INVALID("size", byway_send_with(near.endpoint, near.peer, 1, bytes, 1, &(byway_send_options){0}, 0));
    close_pair();
}

CASE(a_message_that_is_too_long_is_cut_and_described) {
    char start[2];
    byway_status status;
    void *data;
    open_pair(0);
    for (int n = 0; n < 3; n++) OK(byway_send(near.endpoint, near.peer, 1, "hello", 6, FOREVER));
    FAILS(BYWAY_ERR_TRUNCATED, "6 bytes", byway_recv(far.endpoint, far.peer, 1, start, 2, &status, FOREVER));
    CHECK(status.len == 6 && !memcmp(start, "he", 2));
    status.len = 0;
    GIVES(BYWAY_ERR_TRUNCATED, byway_recv_alloc(far.endpoint, far.peer, 1, 0, 5, &data, &status, FOREVER));
    CHECK(status.len == 6 && !data);
    OK(byway_recv_alloc(far.endpoint, far.peer, 1, 0, 6, &data, NULL, FOREVER));
    CHECK(!strcmp(data, "hello"));
    free(data);
    GIVES(BYWAY_ERR_TIMED_OUT, byway_recv(far.endpoint, far.peer, 1, start, 2, NULL, BRIEFLY));
    GIVES(BYWAY_PENDING, byway_recv_alloc(far.endpoint, far.peer, 1, 0, 6, &data, NULL, BRIEFLY));
    close_pair();
}

CASE(copied_sends_of_any_length_are_received_without_waiting) {
    size_t lengths[] = {8, LONG, 0, 100000, 8};
    open_pair(0);
    for (unsigned n = 0; n < 5; n++) {
        uint8_t *sent = pattern(lengths[n], n);
        OK(byway_send_copy(near.endpoint, near.peer, n, sent, lengths[n]));
        free(sent);
    }
    for (unsigned n = 0; n < 5; n++) {
        byway_status status;
        void *data;
        int result;
        do result = byway_recv_alloc(far.endpoint, BYWAY_ANY_PEER, 0, BYWAY_ANY_TAG, LONG, &data, &status, 0);
        while (result == BYWAY_PENDING);
        OK(result);
        CHECK(status.tag == n && status.len == lengths[n] && has_pattern(data, lengths[n], n));
        free(data);
    }
    close_pair();
}

CASE(a_request_gives_its_outcome_once) {
    byway_request receive, send, next;
    byway_status status;
    char word[3];
    open_pair(0);
    OK(byway_irecv(far.endpoint, far.peer, 1, word, 3, NULL, &receive));
    GIVES(BYWAY_PENDING, byway_test(far.endpoint, receive, NULL));
    GIVES(BYWAY_PENDING, byway_wait(far.endpoint, receive, NULL, BRIEFLY));
    OK(byway_isend(near.endpoint, near.peer, 1, "hi", 3, NULL, &send));
    INVALID("not this endpoint's", byway_test(far.endpoint, send, NULL));
    OK(byway_wait(near.endpoint, send, &status, FOREVER));
    CHECK(status.peer == near.peer && status.len == 3);
    OK(byway_wait(far.endpoint, receive, &status, PATIENTLY));
    CHECK(status.peer == far.peer && !strcmp(word, "hi"));

    /* The next request has the same place in the table. */
    OK(byway_irecv(far.endpoint, far.peer, 1, word, 3, NULL, &next));
    byway_request stale[] = {receive, BYWAY_NO_REQUEST, UINT64_MAX};
    for (int n = 0; n < 3; n++) {
        INVALID("has been taken", byway_wait(far.endpoint, stale[n], NULL, FOREVER));
        INVALID("has been taken", byway_cancel(far.endpoint, stale[n]));
    }
    OK(byway_cancel(far.endpoint, next));
    GIVES(BYWAY_ERR_CANCELLED, byway_wait(far.endpoint, next, NULL, FOREVER));

    uint8_t *unwanted = calloc(1, LONG);
    OK(byway_isend(near.endpoint, near.peer, 2, unwanted, LONG, NULL, &send));
    OK(byway_cancel(near.endpoint, send));
    GIVES(BYWAY_ERR_CANCELLED, byway_wait(near.endpoint, send, NULL, FOREVER));
    free(unwanted);
    close_pair();
}

CASE(queues_give_completions_in_order_with_their_messages) {
    byway_queue *queue, *other;
    byway_request requests[4], send;
    byway_completion done[4];
    size_t count;
    char words[4][3];
    open_pair(0);
    OK(byway_queue_create(far.endpoint, &queue));
    OK(byway_queue_create(far.endpoint, &other));
    for (unsigned n = 0; n < 4; n++) {
        OK(byway_irecv(far.endpoint, far.peer, n, words[n], 3, NULL, &requests[n]));
        OK(byway_queue_add(n == 3 ? other : queue, requests[n], words[n]));
    }
    INVALID("is in a queue", byway_queue_add(other, requests[0], NULL));
    INVALID("is in a queue", byway_test(far.endpoint, requests[0], NULL));
    INVALID("still has 3 requests", byway_queue_free(queue));
    INVALID("`capacity` is 0", byway_queue_wait(queue, done, 0, &count, 0));
    GIVES(BYWAY_PENDING, byway_queue_wait(queue, done, 4, &count, BRIEFLY));
    CHECK(count == 0);

    OK(byway_send(near.endpoint, near.peer, 2, "ok", 3, FOREVER));
    OK(byway_send(near.endpoint, near.peer, 0, "too long", 9, FOREVER));
    OK(byway_send(near.endpoint, near.peer, 3, "", 0, FOREVER));
    OK(byway_queue_wait(other, done, 4, &count, FOREVER));
    CHECK(count == 1 && done[0].request == requests[3]);
    /* The first has ended, and the second has not. */
    OK(byway_cancel(far.endpoint, requests[2]));
    OK(byway_cancel(far.endpoint, requests[1]));
    OK(byway_queue_wait(queue, done, 1, &count, 0));
    CHECK(count == 1 && done[0].context == words[2] && done[0].result == BYWAY_OK);
    CHECK(!*done[0].message && done[0].status.tag == 2 && !strcmp(words[2], "ok"));
    OK(byway_queue_wait(queue, done, 4, &count, 0));
    CHECK(count == 2 && done[0].result == BYWAY_ERR_TRUNCATED && done[0].status.len == 9);
    CHECK(done[1].result == BYWAY_ERR_CANCELLED && done[1].status.peer == far.peer);
    INVALID("has been taken", byway_queue_add(queue, requests[0], NULL));
    CHECK(strstr(done[0].message, "cut to fit 3") && strstr(done[1].message, "cancelled"));

    OK(byway_isend(far.endpoint, far.peer, 9, "", 0, NULL, &send));
    OK(byway_queue_add(queue, send, NULL));
    OK(byway_queue_wait(queue, done, 4, &count, FOREVER));
    CHECK(count == 1 && done[0].request == send && done[0].status.tag == 9);
    OK(byway_queue_free(queue));
    OK(byway_queue_free(other));
    close_pair();
}

CASE(a_queue_holds_any_number_of_completions) {
    enum { MANY = 70000 };
    byway_queue *queue;
    byway_completion done[100];
    byway_request request;
    open_pair(0);
    OK(byway_queue_create(far.endpoint, &queue));
    for (size_t total = MANY; total > 0; total /= MANY) {
        for (size_t n = 0; n < total; n++) {
            OK(byway_irecv(far.endpoint, far.peer, n, NULL, 0, NULL, &request));
            OK(byway_queue_add(queue, request, (void *)n));
            OK(byway_cancel(far.endpoint, request));
        }
        for (size_t taken = 0, count; taken < total; taken += count) {
            OK(byway_queue_wait(queue, done, 100, &count, 0));
            for (size_t n = 0; n < count; n++) CHECK(done[n].context == (void *)(taken + n));
        }
    }
    OK(byway_queue_free(queue));
    close_pair();
}

/* Sleeps only in poll until a queue has a completion. */
static byway_completion sleep_for(byway_endpoint *endpoint, byway_queue *queue) {
    struct pollfd descriptor = {.events = POLLIN};
    byway_completion done;
    size_t count;
    OK(byway_get_fd(endpoint, &descriptor.fd));
    while (byway_queue_wait(queue, &done, 1, &count, 0) == BYWAY_PENDING)
        if (byway_arm(endpoint) == BYWAY_OK) CHECK(poll(&descriptor, 1, 60000) == 1);
    CHECK(count == 1);
    return done;
}

CASE(the_descriptor_wakes_a_poll_and_is_otherwise_quiet) {
    for (uint64_t flags = 0; flags <= BYWAY_SHARED; flags++) {
        Side side;
        byway_queue *queue;
        byway_request request;
        struct pollfd descriptor = {.events = POLLIN};
        OK(byway_open(OPTIONS(byway_options, .flags = flags), &side.endpoint));
        pid_t process = start("echo", &side);
        OK(byway_queue_create(side.endpoint, &queue));
        for (int n = 0, back; n < 100; n++) {
            OK(byway_irecv(side.endpoint, side.peer, 1, &back, sizeof back, NULL, &request));
            OK(byway_queue_add(queue, request, NULL));
            OK(byway_send(side.endpoint, side.peer, 0, &n, sizeof n, FOREVER));
            CHECK(sleep_for(side.endpoint, queue).result == BYWAY_OK && back == n);
        }
        OK(byway_get_fd(side.endpoint, &descriptor.fd));
        for (int wakes = 0; byway_arm(side.endpoint) || poll(&descriptor, 1, 50); wakes++) CHECK(wakes < 100);

        OK(byway_irecv(side.endpoint, side.peer, 1, NULL, 0, NULL, &request));
        OK(byway_queue_add(queue, request, NULL));
        kill_and_reap(process);
        byway_completion done = sleep_for(side.endpoint, queue);
        CHECK(done.result == BYWAY_ERR_PEER_LOST && done.status.peer == side.peer);
        byway_close(side.endpoint);
    }
}

static void *take_one(void *queue) {
    byway_completion done;
    size_t count;
    OK(byway_queue_wait(queue, &done, 1, &count, FOREVER));
    return done.context;
}

CASE(a_request_that_has_ended_wakes_whoever_waits_on_its_queue) {
    byway_queue *queue;
    byway_request request;
    pthread_t thread;
    void *context;
    open_pair(BYWAY_SHARED);
    OK(byway_transports_to(near.endpoint, near.peer, NULL, FOREVER));
    OK(byway_queue_create(near.endpoint, &queue));
    OK(byway_isend(near.endpoint, near.peer, 1, "", 0, NULL, &request));
    pthread_create(&thread, NULL, take_one, queue);
    usleep(100000);
    OK(byway_queue_add(queue, request, &request));
    pthread_join(thread, &context);
    CHECK(context == &request);
    close_pair();
}

static void *bounce(void *number) {
    uint64_t tag = (uintptr_t)number;
    byway_queue *queue;
    OK(byway_queue_create(near.endpoint, &queue));
    for (int n = 0, there, back; n < 300; n++) {
        byway_request send, receive;
        OK(byway_irecv(near.endpoint, near.peer, tag, &back, sizeof back, NULL, &receive));
        OK(byway_queue_add(queue, receive, &back));
        OK(byway_isend(near.endpoint, near.peer, tag, &n, sizeof n, NULL, &send));
        OK(byway_wait(near.endpoint, send, NULL, FOREVER));
        OK(byway_recv(far.endpoint, far.peer, tag, &there, sizeof there, NULL, FOREVER));
        OK(byway_send(far.endpoint, far.peer, tag, &there, sizeof there, FOREVER));
        CHECK(take_one(queue) == &back && back == n);
    }
    OK(byway_queue_free(queue));
    return NULL;
}

CASE(threads_share_an_endpoint) {
    pthread_t threads[4];
    open_pair(BYWAY_SHARED);
    for (uintptr_t n = 0; n < 4; n++) pthread_create(&threads[n], NULL, bounce, (void *)n);
    for (int n = 0; n < 4; n++) pthread_join(threads[n], NULL);
    close_pair();
}
