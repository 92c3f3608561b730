/* Results, options, peers, jobs and processes. */
#include "rig.h"

static void *fail_elsewhere(void *unused) {
    CHECK(!strcmp(byway_last_error(), ""));
    INVALID("`endpoint` is NULL", byway_shutdown(NULL));
    return unused;
}

CASE(results_have_names_and_each_thread_its_own_message) {
    CHECK(!strcmp(byway_result_name(BYWAY_ERR_PEER_LOST), "BYWAY_ERR_PEER_LOST"));
    CHECK(!strcmp(byway_result_name(-999), "an unknown result"));
    CHECK(!strcmp(byway_version(), VERSION));
    CHECK(byway_means_peer_gone(BYWAY_ERR_UNREACHABLE) && !byway_means_peer_gone(BYWAY_ERR_REVOKED));

    pthread_t thread;
    INVALID("`group` is NULL", byway_barrier(NULL, 0));
    pthread_create(&thread, NULL, fail_elsewhere, NULL);
    pthread_join(thread, NULL);
    CHECK(!strcmp(byway_last_error(), "`group` is NULL"));
}

static int try_options(const byway_options *options) {
    byway_endpoint *endpoint = (byway_endpoint *)&endpoint;
    int result = byway_open(options, &endpoint);
    CHECK((result == BYWAY_OK) == (endpoint != NULL));
    OK(byway_close(endpoint));
    return result;
}

CASE(options_may_be_longer_but_not_shorter) {
    struct {
        byway_options known;
        uint64_t later;
    } newer = {{.size = sizeof newer}, 0};
    OK(try_options(&newer.known));
    newer.later = 1;
    INVALID("this release of Byway lacks", try_options(&newer.known));
    INVALID("`options->size` is 0", try_options(&(byway_options){0}));
    INVALID("sizeof", try_options(&(byway_options){.size = SIZE_MAX}));
    INVALID("sizeof", try_options(&(byway_options){.size = sizeof(byway_options) - 8}));
    INVALID("flags 0x40", try_options(OPTIONS(byway_options, .flags = 0x41)));

    /* Nothing beyond the size is read. */
    size_t *only_size = malloc(sizeof *only_size);
    *only_size = sizeof *only_size;
    INVALID("`options->size` is 8", try_options((byway_options *)only_size));
    free(only_size);
}

static int listens_with(const byway_options *options) {
    byway_endpoint *endpoint;
    uint16_t port;
    OK(byway_open(options, &endpoint));
    OK(byway_get_port(endpoint, &port));
    OK(byway_close(endpoint));
    return port != 0;
}

CASE(settings_override_the_environment_and_that_the_defaults) {
    const char *const *listen = LIST(" byway_listen = 127.0.0.1:0\r\n");
    CHECK(!listens_with(NULL));
    CHECK(listens_with(OPTIONS(byway_options, .defaults = listen)));
    setenv("BYWAY_LISTEN", "host", 1);
    CHECK(!listens_with(OPTIONS(byway_options, .defaults = listen)));
    CHECK(listens_with(OPTIONS(byway_options, .settings = listen)));

    setenv("BYWAY_CREDIT", "lots", 1);
    FAILS(BYWAY_ERR_SETTING, "BYWAY_CREDIT: `lots`", try_options(NULL));
    OK(try_options(OPTIONS(byway_options, .flags = BYWAY_IGNORE_ENVIRONMENT,
                           .settings = LIST("BYWAY_BTL=sm"))));
    unsetenv("BYWAY_CREDIT");

    const char *bad[][2] = {{"BYWAY_BLT=sm", "did you mean BYWAY_BTL"},
                            {"sm", "NAME=value"},
                            {"BYWAY_RANK=1", "only in the environment"}};
    for (int n = 0; n < 3; n++)
        FAILS(BYWAY_ERR_SETTING, bad[n][1],
              try_options(OPTIONS(byway_options, .settings = LIST(bad[n][0]))));
    FAILS(BYWAY_ERR_SETTING, "is empty", try_options(OPTIONS(byway_options, .secret = " \n")));
    FAILS(BYWAY_ERR_SYSTEM, "nowhere0",
          try_options(OPTIONS(byway_options, .settings = LIST("BYWAY_BTL=tcp:nowhere0"))));
}

CASE(an_address_travels_as_text_however_that_is_typed) {
    byway_address address, read;
    char text[BYWAY_ADDRESS_TEXT_SIZE], typed[200];
    byway_peer peer;
    open_pair(0);
    OK(byway_get_address(far.endpoint, &address));
    OK(byway_address_to_text(&address, text));
    snprintf(typed, sizeof typed, " %.64s\r\n%s\n", text, text + 64);
    for (char *digit = typed; *digit; digit++) *digit -= *digit >= 'a' ? 'a' - 'A' : 0;
    OK(byway_address_from_text(typed, &read));
    OK(byway_add_peer(near.endpoint, &read, sizeof read, &peer));
    CHECK(peer == near.peer);

    INVALID("hexadecimal", byway_address_from_text("node1:7000", &read));
    INVALID("64 bytes, not 63", byway_address_from_text(text + 2, &read));
    INVALID("64 bytes, not 10", byway_add_peer(near.endpoint, &address, 10, &peer));
    close_pair();
}

CASE(a_client_reaches_a_service_by_its_port) {
    byway_endpoint *server, *client, *stranger;
    byway_peer peer, refused;
    byway_status status;
    byway_event event;
    uint16_t port;
    char service[32], *names;
    OK(byway_open(OPTIONS(byway_options, .secret = "sesame\n",
                          .settings = LIST("BYWAY_LISTEN=127.0.0.1:0")), &server));
    OK(byway_open(OPTIONS(byway_options, .secret = "sesame"), &client));
    OK(byway_open(OPTIONS(byway_options, .secret = "barley"), &stranger));
    OK(byway_get_port(server, &port));
    snprintf(service, sizeof service, "127.0.0.1:%d", port);
    GIVES(BYWAY_PENDING, byway_next_event(server, &event, 0));

    FAILS(BYWAY_ERR_UNREACHABLE, service, byway_connect(stranger, service, &refused, PATIENTLY));
    FAILS(BYWAY_ERR_UNREACHABLE, "host:port", byway_connect(client, "no port", &refused, PATIENTLY));
    OK(byway_connect(client, service, &peer, PATIENTLY));
    OK(byway_transports_to(client, peer, &names, 0));
    CHECK(!strcmp(names, getenv("BYWAY_BTL")));
    free(names);
    OK(byway_stop_accepting(server));
    OK(byway_send(client, peer, 1, "hello", 5, FOREVER));
    OK(byway_recv(server, BYWAY_ANY_PEER, 1, service, 5, &status, FOREVER));
    event = await_event(server, BYWAY_JOINED);
    CHECK(event.peer == status.peer && event.result == BYWAY_OK && !*event.message);

    OK(byway_remove_peer(client, peer, PATIENTLY));
    event = await_event(server, BYWAY_LEFT);
    CHECK(event.peer == status.peer && event.result == BYWAY_ERR_PEER_LEFT);
    CHECK(strstr(event.message, "has disconnected") != NULL);
    GIVES(BYWAY_ERR_UNKNOWN_PEER, byway_send(client, peer, 1, "", 0, FOREVER));
    snprintf(service, sizeof service, "127.0.0.1:%d", port);
    GIVES(BYWAY_ERR_UNREACHABLE, byway_connect(client, service, &refused, BYWAY_MILLISECONDS(300)));
    OK(byway_close(stranger));
    OK(byway_close(client));
    OK(byway_close(server));
}

CASE(cutting_a_peer_off_fails_its_requests) {
    byway_request request;
    int result;
    open_pair(0);
    while ((result = byway_transports_to(near.endpoint, near.peer, NULL, 0)) == BYWAY_PENDING) {}
    OK(result);
    OK(byway_irecv(near.endpoint, near.peer, 1, NULL, 0, NULL, &request));
    OK(byway_cut_off(near.endpoint, near.peer));
    GIVES(BYWAY_ERR_PEER_LOST, byway_test(near.endpoint, request, NULL));
    OK(byway_cut_off(near.endpoint, near.peer));
    close_pair();
}

CASE(a_number_that_names_no_peer_is_refused) {
    byway_request request;
    byway_remote *remote;
    byway_group *group;
    open_pair(0);
    byway_peer strangers[] = {0, 12345, far.peer, UINT32_MAX, BYWAY_ANY_PEER};
    for (int n = 0; n < 5; n++) {
        byway_peer peer = strangers[n];
        int unknown = BYWAY_ERR_UNKNOWN_PEER;
        GIVES(unknown, byway_send(near.endpoint, peer, 1, "x", 1, FOREVER));
        GIVES(unknown, byway_isend(near.endpoint, peer, 1, "x", 1, NULL, &request));
        GIVES(unknown, byway_send_copy(near.endpoint, peer, 1, "x", 1));
        GIVES(unknown, byway_transports_to(near.endpoint, peer, NULL, FOREVER));
        GIVES(unknown, byway_remove_peer(near.endpoint, peer, FOREVER));
        GIVES(unknown, byway_attach_by_id(near.endpoint, peer, 1, &remote, FOREVER));
        OK(byway_cut_off(near.endpoint, peer));
        OK(byway_group_create(near.endpoint, 1, (byway_peer[]){near.peer, peer}, 2, 0, &group));
        CHECK(byway_barrier(group, BRIEFLY) < 0);
        if (peer == BYWAY_ANY_PEER) break;
        GIVES(unknown, byway_recv(near.endpoint, peer, 1, NULL, 0, NULL, FOREVER));
        GIVES(unknown, byway_probe(near.endpoint, peer, 1, 0, NULL, FOREVER));
        GIVES(unknown, byway_flush(near.endpoint, peer, FOREVER));
    }
    close_pair();
}

CASE(telemetry_is_prometheus_text) {
    char *text;
    open_pair(0);
    OK(byway_send(near.endpoint, near.peer, 1, "x", 1, FOREVER));
    OK(byway_telemetry(near.endpoint, &text));
    CHECK(strstr(text, "# TYPE byway_") && text[strlen(text) - 1] == '\n');
    free(text);
    close_pair();
}

CASE(closing_frees_whatever_is_left) {
    static char memory[64];
    byway_window *window;
    byway_queue *queue;
    byway_group *group;
    byway_request request;
    int before = count_descriptors();
    open_pair(0);
    OK(byway_window_over(far.endpoint, memory, sizeof memory, NULL, &window));
    send_key(far, window);
    receive_key(near);
    OK(byway_window_allocate(near.endpoint, 4096, NULL, &window));
    OK(byway_group_create(near.endpoint, 1, &near.peer, 1, 0, &group));
    OK(byway_queue_create(near.endpoint, &queue));
    byway_layout layout = {8, 1, {{2, 32}}};
    OK(byway_irecv(near.endpoint, BYWAY_ANY_PEER, 1, memory, sizeof memory,
                   OPTIONS(byway_recv_options, .layout = &layout), &request));
    OK(byway_queue_add(queue, request, NULL));
    window = NULL, group = NULL, queue = NULL;
    close_pair();
    CHECK(count_descriptors() == before);
}

static void *receive_in_vain(void *unused) {
    GIVES(BYWAY_ERR_CLOSED, byway_recv(near.endpoint, BYWAY_ANY_PEER, 1, NULL, 0, NULL, FOREVER));
    return unused;
}

static void *wait_in_vain(void *queue) {
    byway_completion completion;
    size_t count;
    GIVES(BYWAY_ERR_CLOSED, byway_queue_wait(queue, &completion, 1, &count, FOREVER));
    return NULL;
}

CASE(shutting_down_ends_the_waits_of_other_threads) {
    pthread_t threads[2];
    byway_queue *queue;
    byway_window *window;
    open_pair(BYWAY_SHARED);
    OK(byway_queue_create(near.endpoint, &queue));
    OK(byway_window_allocate(near.endpoint, 64, NULL, &window));
    open_all(window);
    pthread_create(&threads[0], NULL, receive_in_vain, NULL);
    pthread_create(&threads[1], NULL, wait_in_vain, queue);
    usleep(20000);
    OK(byway_shutdown(near.endpoint));
    for (int n = 0; n < 2; n++) pthread_join(threads[n], NULL);
    GIVES(BYWAY_ERR_CLOSED, byway_send(near.endpoint, near.peer, 1, "", 0, FOREVER));
    OK(byway_window_free(window, FOREVER));
    close_pair();
}

CASE(a_forked_child_cannot_harm_its_parents_endpoint) {
    byway_window *window;
    byway_queue *queue;
    byway_request request;
    char word[6];
    int fd;
    open_pair(0);
    OK(byway_window_allocate(far.endpoint, 64, NULL, &window));
    send_key(far, window);
    byway_remote *remote = receive_key(near);
    byway_key key = open_all(window);
    OK(byway_queue_create(near.endpoint, &queue));
    OK(byway_irecv(near.endpoint, near.peer, 1, word, sizeof word, NULL, &request));

    /* The sanitizer's allocator does not survive a fork while another thread is in it. */
    usleep(200000);
    pid_t child = fork();
    if (!child) {
        int forked = BYWAY_ERR_FORKED;
        FAILS(forked, "open another here", byway_send(near.endpoint, near.peer, 1, "", 0, FOREVER));
        GIVES(forked, byway_wait(near.endpoint, request, NULL, FOREVER));
        GIVES(forked, byway_put(remote, 0, "child", 6, NULL, FOREVER));
        GIVES(forked, byway_revoke(window, key.id, FOREVER));
        GIVES(forked, byway_get_fd(near.endpoint, &fd));
        GIVES(forked, byway_arm(near.endpoint));
        GIVES(forked, byway_queue_free(queue));
        GIVES(forked, byway_detach(remote));
        GIVES(forked, byway_window_free(window, FOREVER));
        GIVES(forked, byway_close(near.endpoint));
        open_pair(0);
        OK(byway_send(near.endpoint, near.peer, 1, "child", 6, FOREVER));
        OK(byway_recv(far.endpoint, far.peer, 1, word, sizeof word, NULL, FOREVER));
        close_pair();
        _exit(strcmp(word, "child"));
    }
    finish(child);
    OK(byway_send(far.endpoint, far.peer, 1, "after", 6, FOREVER));
    OK(byway_wait(near.endpoint, request, NULL, FOREVER));
    CHECK(!strcmp(word, "after") && *(char *)byway_window_data(window) == 0);
    close_pair();
}

/* Rank 1 dies after the first collective. */
ROLE(one_of_three_ranks) {
    byway_endpoint *endpoint;
    byway_group *world, *survivors;
    byway_peer last, second;
    OK(byway_join(NULL, &endpoint, &world));
    uint32_t rank = byway_rank(world), bits = 1u << rank, all;
    CHECK(byway_size(world) == 3 && (int)rank == atoi(getenv("BYWAY_RANK")));
    OK(byway_allreduce(world, &bits, &all, 1, BYWAY_UINT32, BYWAY_OR, FOREVER));
    CHECK(all == 7);
    OK(byway_member(world, 1, &second));
    if (rank == 1) {
        for (int n = 0; n < 2; n++) OK(byway_recv(endpoint, BYWAY_ANY_PEER, 1, NULL, 0, NULL, PATIENTLY));
        _exit(0);
    }
    OK(byway_send(endpoint, second, 1, NULL, 0, FOREVER));

    CHECK(byway_means_peer_gone(byway_barrier(world, PATIENTLY)));
    OK(byway_group_shrink(world, &survivors, PATIENTLY));
    OK(byway_member(world, 2, &last));
    OK(byway_member(survivors, 1, &second));
    CHECK(byway_size(survivors) == 2 && byway_rank(survivors) == rank / 2 && second == last);
    OK(byway_allreduce(survivors, &bits, &all, 1, BYWAY_UINT32, BYWAY_OR, FOREVER));
    CHECK(all == 5);
    int result = byway_close(endpoint);
    CHECK(result == BYWAY_OK || byway_means_peer_gone(result));
}

CASE(the_survivors_of_a_job_shrink_its_group_and_go_on) {
    byway_endpoint *endpoint;
    uint16_t port;
    OK(byway_open(OPTIONS(byway_options, .settings = LIST("BYWAY_LISTEN=127.0.0.1:0")), &endpoint));
    OK(byway_get_port(endpoint, &port));
    OK(byway_close(endpoint));
    setenv("BYWAY_LISTEN", "host", 1);
    pid_t ranks[3];
    for (int n = 0; n < 3; n++) ranks[n] = start_rank("one_of_three_ranks", n, 3, port);
    for (int n = 0; n < 3; n++) finish(ranks[n]);
}

CASE(bad_jobs_and_groups_are_refused) {
    byway_endpoint *endpoint;
    byway_group *world, *group;
    byway_peer peer;
    float numbers[2] = {0};
    OK(byway_join(NULL, &endpoint, &world));
    CHECK(byway_rank(world) == 0 && byway_size(world) == 1);
    INVALID("no rank 1", byway_member(world, 1, &peer));
    INVALID("no rank 1", byway_broadcast(world, 1, numbers, 4, FOREVER));
    INVALID("no rank 0", byway_group_create(endpoint, 1, NULL, 0, 0, &group));
    OK(byway_barrier(world, FOREVER));
    OK(byway_close(endpoint));

    setenv("BYWAY_RANK", "0", 1);
    CHECK(byway_join(NULL, &endpoint, &world) < 0 && strstr(byway_last_error(), "BYWAY_SIZE"));
    CHECK(!endpoint && !world);
}
