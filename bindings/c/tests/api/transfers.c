/* Paged transfers, and the death of either end. */
#include "rig.h"

enum { PAGE = 4096, CACHE_PAGES = 2048, CACHE = PAGE * CACHE_PAGES, NOTICE = 9 };

/* Makes a window over new bytes of a pattern, which the caller frees. */
static byway_window *patterned(Side side, size_t len, unsigned seed) {
    byway_window *window;
    OK(byway_window_over(side.endpoint, pattern(len, seed), len, NULL, &window));
    return window;
}

static void free_patterned(byway_window *window) {
    void *bytes = byway_window_data(window);
    OK(byway_window_free(window, PATIENTLY));
    free(bytes);
}

static uint8_t *at(byway_window *window, size_t offset) {
    return (uint8_t *)byway_window_data(window) + offset;
}

static void expect_notice(const char *text) {
    char heard[16];
    OK(byway_recv(far.endpoint, far.peer, NOTICE, heard, sizeof heard, NULL, PATIENTLY));
    CHECK(!strcmp(heard, text));
}

CASE(pages_move_by_indices_of_each_type) {
    byway_paging paging = BYWAY_PAGING(PAGE);
    struct {
        byway_type type;
        const void *ours, *theirs;
    } lists[] = {{BYWAY_INT32, (int32_t[]){0, 1, 3}, (int32_t[]){6, 7, 2}},
                 {BYWAY_UINT32, (uint32_t[]){0, 1, 3}, (uint32_t[]){6, 7, 2}},
                 {BYWAY_INT64, (int64_t[]){0, 1, 3}, (int64_t[]){6, 7, 2}},
                 {BYWAY_UINT64, (uint64_t[]){0, 1, 3}, (uint64_t[]){6, 7, 2}}};
    open_pair(0);
    for (int n = 0; n < 8; n++) {
        byway_window *ours = patterned(near, 4 * PAGE, 1), *theirs = patterned(far, 8 * PAGE, 2);
        byway_pages *pages;
        send_key(far, theirs);
        OK(byway_pages_by_index(&paging, lists[n / 2].ours, &paging, lists[n / 2].theirs, 3,
                                lists[n / 2].type, &pages));
        CHECK(byway_pages_len(pages) == 3 * PAGE);
        byway_part part = {ours, receive_key(near), pages};
        OK(byway_transfer(n % 2 ? BYWAY_READ : BYWAY_WRITE, &part, 1,
                          &(byway_notification){NOTICE, "moved", 6}, n < 4 ? FOREVER : PATIENTLY));
        expect_notice("moved");
        CHECK(!memcmp(at(ours, 0), at(theirs, 6 * PAGE), 2 * PAGE));
        CHECK(!memcmp(at(ours, 3 * PAGE), at(theirs, 2 * PAGE), PAGE));
        CHECK(n % 2 ? has_pattern(at(theirs, 0), 8 * PAGE, 2) : has_pattern(at(ours, 0), 4 * PAGE, 1));
        byway_pages_free(pages);
        OK(byway_detach(part.remote));
        free_patterned(ours), free_patterned(theirs);
    }
    close_pair();
}

CASE(a_transfer_has_parts_and_outlives_its_description) {
    byway_part parts[2];
    byway_pages *by_index, *by_range;
    byway_window *theirs[2];
    byway_request request;
    byway_status status;
    open_pair(0);
    for (unsigned n = 0; n < 2; n++) {
        theirs[n] = patterned(far, 8 * PAGE, 10 + n);
        byway_key key = open_all(theirs[n]);
        OK(byway_iattach(near.endpoint, key.bytes, key.len, &parts[n].remote, &request));
        OK(byway_wait(near.endpoint, request, NULL, FOREVER));
        OK(byway_window_allocate(near.endpoint, 2 * PAGE, NULL, &parts[n].local));
    }
    /* There a page has 512 bytes in each of two layers, and here they are side by side. */
    byway_paging layered = {64, 512, {512, 1, {{2, 4 * PAGE}}}}, packed = BYWAY_PAGING(1024);
    OK(byway_pages_by_index(&packed, (int32_t[]){1}, &layered, (int32_t[]){3}, 1, BYWAY_INT32, &by_index));
    OK(byway_pages_by_range((byway_range[]){{1, 7, 5000}, {6000, 0, 3}}, 2, &by_range));
    parts[0].pages = by_index, parts[1].pages = by_range;

    char *text = strdup("both");
    OK(byway_itransfer(BYWAY_READ, parts, 2, &(byway_notification){NOTICE, text, 5}, FOREVER, &request));
    free(text);
    byway_pages_free(by_index), byway_pages_free(by_range);
    OK(byway_detach(parts[0].remote));
    OK(byway_wait(near.endpoint, request, &status, FOREVER));
    CHECK(status.peer == near.peer && status.len == 1024 + 5003);
    expect_notice("both");
    CHECK(!memcmp(at(parts[0].local, 1024), at(theirs[0], 64 + 3 * 512), 512));
    CHECK(!memcmp(at(parts[0].local, 1536), at(theirs[0], 64 + 3 * 512 + 4 * PAGE), 512));
    CHECK(!memcmp(at(parts[1].local, 1), at(theirs[1], 7), 5000) && *at(parts[1].local, 0) == 0);
    CHECK(!memcmp(at(parts[1].local, 6000), at(theirs[1], 0), 3));
    free_patterned(theirs[0]), free_patterned(theirs[1]);
    close_pair();
}

static int try_indices(int direction, byway_part part, const int32_t *ours, const int32_t *theirs) {
    byway_paging paging = BYWAY_PAGING(PAGE);
    byway_pages *pages;
    int result = byway_pages_by_index(&paging, ours, &paging, theirs, 2, BYWAY_INT32, &pages);
    part.pages = pages;
    result = result ? result : byway_transfer(direction, &part, 1, &(byway_notification){NOTICE, "", 0}, FOREVER);
    byway_pages_free(pages);
    return result;
}

CASE(a_bad_transfer_moves_nothing_and_notifies_nobody) {
    byway_paging paging = BYWAY_PAGING(PAGE), longer = BYWAY_PAGING(2 * PAGE);
    byway_pages *pages;
    int32_t good[] = {0, 1};
    open_pair(0);
    byway_window *ours = patterned(near, 2 * PAGE, 1), *theirs = patterned(far, 2 * PAGE, 2);
    send_key(far, theirs);
    byway_part part = {ours, receive_key(near), NULL};
    INVALID("no page -1", try_indices(BYWAY_WRITE, part, good, (int32_t[]){0, -1}));
    INVALID("listed twice", try_indices(BYWAY_WRITE, part, good, (int32_t[]){1, 1}));
    GIVES(BYWAY_ERR_OUTSIDE_WINDOW, try_indices(BYWAY_WRITE, part, good, (int32_t[]){0, 2}));
    GIVES(BYWAY_ERR_OUTSIDE_WINDOW, try_indices(BYWAY_READ, part, (int32_t[]){0, 2}, good));
    INVALID("direction 3", try_indices(BYWAY_READ | BYWAY_WRITE, part, good, good));
    INVALID("another endpoint's", try_indices(BYWAY_READ, (byway_part){theirs, part.remote, NULL}, good, good));
    INVALID("needs a part", byway_transfer(BYWAY_READ, &part, 0, NULL, FOREVER));
    INVALID("BYWAY_INT32, ", byway_pages_by_index(&paging, good, &paging, good, 1, BYWAY_INT16, &pages));
    INVALID("", byway_pages_by_index(&paging, good, &longer, good, 1, BYWAY_INT32, &pages));
    CHECK(byway_pages_by_range(&(byway_range){SIZE_MAX, 0, 2}, 1, &pages) < 0 && !pages);
    GIVES(BYWAY_PENDING, byway_probe(far.endpoint, far.peer, NOTICE, 0, NULL, BRIEFLY));
    CHECK(has_pattern(at(ours, 0), 2 * PAGE, 1) && has_pattern(at(theirs, 0), 2 * PAGE, 2));
    free_patterned(ours), free_patterned(theirs);
    close_pair();
}

/* Every page of a cache, of which no two are neighbours at both ends. */
static byway_pages *reversed(void) {
    byway_paging paging = BYWAY_PAGING(PAGE);
    uint32_t ours[CACHE_PAGES], theirs[CACHE_PAGES];
    byway_pages *pages;
    for (uint32_t n = 0; n < CACHE_PAGES; n++) ours[n] = n, theirs[n] = CACHE_PAGES - 1 - n;
    OK(byway_pages_by_index(&paging, ours, &paging, theirs, CACHE_PAGES, BYWAY_UINT32, &pages));
    return pages;
}

static byway_window *blank_cache(Side side) {
    static uint8_t cache[CACHE];
    byway_window *window;
    OK(byway_window_over(side.endpoint, cache, CACHE, NULL, &window));
    return window;
}

ROLE(own_a_cache) {
    Side side = meet_parent();
    send_key(side, blank_cache(side));
    pause();
}

static int is_success_or(int ending, int result) {
    if (result != BYWAY_OK) GIVES(ending, result);
    return result == BYWAY_OK;
}

CASE(an_abort_or_a_timeout_frees_the_pages_and_keeps_the_peer) {
    enum { PARTS = 16 };
    Side side;
    byway_part parts[PARTS];
    byway_request request;
    byway_pages *pages = reversed();
    OK(byway_open(NULL, &side.endpoint));
    pid_t process = start("own_a_cache", &side);
    byway_part part = {blank_cache(side), receive_key(side), pages};
    for (int n = 0; n < PARTS; n++) parts[n] = part;

    /* Either may come too late, but not every time. */
    do {
        OK(byway_itransfer(BYWAY_READ, parts, PARTS, NULL, FOREVER, &request));
        OK(byway_cancel(side.endpoint, request));
    } while (is_success_or(BYWAY_ERR_ABORTED, byway_wait(side.endpoint, request, NULL, FOREVER)));
    while (is_success_or(BYWAY_ERR_TIMED_OUT, byway_transfer(BYWAY_READ, parts, PARTS, NULL, 1000))) {}
    do OK(byway_itransfer(BYWAY_READ, parts, PARTS, NULL, 1000, &request));
    while (is_success_or(BYWAY_ERR_TIMED_OUT, byway_wait(side.endpoint, request, NULL, FOREVER)));

    /* A request that is in a queue can be aborted too. */
    byway_queue *queue;
    byway_completion done;
    size_t count;
    OK(byway_queue_create(side.endpoint, &queue));
    do {
        OK(byway_itransfer(BYWAY_READ, parts, PARTS, NULL, FOREVER, &request));
        OK(byway_queue_add(queue, request, NULL));
        OK(byway_cancel(side.endpoint, request));
        OK(byway_queue_wait(queue, &done, 1, &count, FOREVER));
    } while (is_success_or(BYWAY_ERR_ABORTED, done.result));

    uint8_t *marks = pattern(CACHE, 5);
    memcpy(at(part.local, 0), marks, CACHE);
    OK(byway_flush(side.endpoint, side.peer, FOREVER));
    CHECK(!memcmp(at(part.local, 0), marks, CACHE));
    OK(byway_transfer(BYWAY_READ, &part, 1, NULL, FOREVER));
    CHECK(!memcmp(at(part.local, 0), memset(marks, 0, CACHE), CACHE));
    free(marks);
    byway_pages_free(pages);
    OK(byway_remove_peer(side.endpoint, side.peer, FOREVER));
    kill_and_reap(process);
    OK(byway_close(side.endpoint));
}

CASE(a_timeout_ends_a_transfer_whose_owner_is_stopped_part_way) {
    enum { PARTS = 4096 };
    static byway_part parts[PARTS];
    Side side;
    byway_request request;
    OK(byway_open(NULL, &side.endpoint));
    pid_t process = start("own_a_cache", &side);
    byway_pages *pages = reversed();
    byway_part part = {patterned(side, CACHE, 1), receive_key(side), pages};
    for (int n = 0; n < PARTS; n++) parts[n] = part;
    OK(byway_itransfer(BYWAY_WRITE, parts, PARTS, NULL, BYWAY_MILLISECONDS(300), &request));
    usleep(20000);
    stop(process);

    /* Whether it is in doubt depends on what the owner was doing. If so, the window is still in use. */
    int result = byway_wait(side.endpoint, request, NULL, FOREVER);
    if (result == BYWAY_ERR_IN_DOUBT) result = byway_window_free(part.local, BRIEFLY);
    GIVES(BYWAY_ERR_TIMED_OUT, result);
    kill(process, SIGCONT);
    OK(byway_flush(side.endpoint, side.peer, FOREVER));
    free_patterned(part.local);
    byway_pages_free(pages);
    OK(byway_close(side.endpoint));
    kill_and_reap(process);
}

ROLE(attach_and_idle) {
    Side side = meet_parent();
    receive_key(side);
    OK(byway_send(side.endpoint, side.peer, NOTICE, NULL, 0, FOREVER));
    pause();
}

CASE(a_window_names_the_stopped_origin_that_holds_it_up) {
    Side side;
    byway_timeout patience;
    byway_peer *users;
    size_t count;
    OK(byway_open(OPTIONS(byway_options, .settings = LIST("BYWAY_CLOSE_TIMEOUT=20ms")), &side.endpoint));
    OK(byway_get_close_timeout(side.endpoint, &patience));
    CHECK(patience == BYWAY_MILLISECONDS(20));
    pid_t process = start("attach_and_idle", &side);
    byway_window *window = blank_cache(side);
    send_key(side, window);
    OK(byway_recv(side.endpoint, side.peer, NOTICE, NULL, 0, NULL, FOREVER));
    stop(process);

    GIVES(BYWAY_ERR_TIMED_OUT, byway_window_free(window, patience));
    OK(byway_window_users(window, &users, &count));
    CHECK(count == 1 && users[0] == side.peer);
    GIVES(BYWAY_ERR_TIMED_OUT, byway_remove_peer(side.endpoint, users[0], 0));
    free(users);
    OK(byway_window_free(window, PATIENTLY));
    kill_and_reap(process);
    OK(byway_close(side.endpoint));
}

enum { KILLS = 100 };

/* Checks that the later kills leave no more descriptors open, once all has settled. The earlier
 * ones are not counted, since TCP opens two lasting sockets only when it first needs them. */
static void check_descriptors(int kill) {
    static int before;
    if (kill == KILLS / 3) before = count_descriptors();
    if (kill < KILLS - 1) return;
    for (int wait = 0; wait < 1000 && count_descriptors() > before; wait++) usleep(10000);
    CHECK(count_descriptors() <= before);
}

static void *kill_soon(void *process) {
    usleep(1000 + rand() % 10000);
    kill_and_reap(*(pid_t *)process);
    return NULL;
}

CASE(killing_the_owner_fails_a_transfer) {
    Side side;
    byway_pages *pages = reversed();
    OK(byway_open(NULL, &side.endpoint));
    byway_window *window = blank_cache(side);
    for (int n = 0; n < KILLS; n++) {
        pthread_t killer;
        pid_t process = start("own_a_cache", &side);
        byway_part part = {window, receive_key(side), pages};
        pthread_create(&killer, NULL, kill_soon, &process);
        while (is_success_or(BYWAY_ERR_PEER_LOST,
                             byway_transfer(n % 2 ? BYWAY_READ : BYWAY_WRITE, &part, 1, NULL, FOREVER))) {}
        pthread_join(killer, NULL);
        OK(byway_detach(part.remote));
        OK(byway_cut_off(side.endpoint, side.peer));
        check_descriptors(n);
    }
    byway_pages_free(pages);
    OK(byway_close(side.endpoint));
}

ROLE(transfer_for_ever) {
    Side side = meet_parent();
    byway_part part = {blank_cache(side), receive_key(side), reversed()};
    for (int n = getpid();; n++)
        OK(byway_transfer(n % 2 ? BYWAY_READ : BYWAY_WRITE, &part, 1,
                          &(byway_notification){NOTICE, "", 0}, FOREVER));
}

CASE(killing_the_origin_fails_the_wait_for_its_notification_and_frees_the_window) {
    Side side;
    OK(byway_open(NULL, &side.endpoint));
    for (int n = 0; n < KILLS; n++) {
        pthread_t killer;
        pid_t process = start("transfer_for_ever", &side);
        byway_window *window = blank_cache(side);
        send_key(side, window);
        OK(byway_recv(side.endpoint, side.peer, NOTICE, NULL, 0, NULL, FOREVER));
        pthread_create(&killer, NULL, kill_soon, &process);
        while (is_success_or(BYWAY_ERR_PEER_LOST,
                             byway_recv(side.endpoint, side.peer, NOTICE, NULL, 0, NULL, FOREVER))) {}
        pthread_join(killer, NULL);
        byway_event event = await_event(side.endpoint, BYWAY_LEFT);
        CHECK(event.peer == side.peer && event.result == BYWAY_ERR_PEER_LOST);
        OK(byway_window_free(window, FOREVER));
        OK(byway_cut_off(side.endpoint, side.peer));
        check_descriptors(n);
    }
    OK(byway_close(side.endpoint));
}
