/* GPU memory, on the stand-in driver, whose pointers fault if the CPU touches them. */
#include <dlfcn.h>

#include "cuda.h"

enum { PAGE = 4096, BIG = 1 << 20, TAG = 7 };

static uint8_t *pattern_on(int is_gpu, size_t len, unsigned seed) {
    return is_gpu ? gpu_pattern(len, seed) : pattern(len, seed);
}

static void free_on(int is_gpu, void *memory) {
    (is_gpu ? gpu_free : free)(memory);
}

static int has_pattern_on(int is_gpu, const void *memory, size_t len, unsigned seed) {
    return (is_gpu ? gpu_has_pattern : has_pattern)(memory, len, seed);
}

static byway_window *window_over(Side side, void *memory, size_t len) {
    byway_window *window;
    OK(byway_window_over(side.endpoint, memory, len, NULL, &window));
    CHECK(byway_window_data(window) == memory && byway_window_len(window) == len);
    return window;
}

static void await(Side side, byway_request request) {
    OK(byway_wait(side.endpoint, request, NULL, PATIENTLY));
}

static void pass(const void *from, void *to, size_t len, const byway_send_options *options) {
    byway_request request;
    OK(byway_irecv(far.endpoint, far.peer, TAG, to, len, NULL, &request));
    OK(byway_send_with(near.endpoint, near.peer, TAG, from, len, options, PATIENTLY));
    await(far, request);
}

/* The value of a series of the endpoint's telemetry, by a part of its line. */
static long counter(Side side, const char *name) {
    char *text;
    OK(byway_telemetry(side.endpoint, &text));
    const char *line = strstr(text, name);
    CHECK(line != NULL);
    long value = atol(strchr(line, ' '));
    free(text);
    return value;
}

CASE(a_driver_is_never_loaded_and_is_noticed_once_the_program_loads_it) {
    long ball = 1, got = 0;
    open_pair(0);
    OK(byway_window_free(window_over(near, &ball, sizeof ball), FOREVER));
    pass(&ball, &got, sizeof ball, NULL);
    CHECK(!dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));
    /* A driver that is loaded has no memory until it is initialised. */
    CHECK(dlopen("libcuda.so.1", RTLD_NOW) != NULL);
    pass(&ball, &got, sizeof ball, NULL);

    use_gpu(0);
    uint8_t *from = gpu_pattern(8, 1), *to = gpu_pattern(8, 2);
    OK(byway_send(near.endpoint, near.peer, TAG, from, 8, FOREVER));
    OK(byway_recv(far.endpoint, far.peer, TAG, to, 8, NULL, FOREVER));
    CHECK(gpu_has_pattern(to, 8, 1));
    close_pair();
}

CASE(a_library_that_is_loaded_after_the_endpoint_can_be_unloaded) {
    long ball = 1, got = 0;
    open_pair(0);
    void *library = dlopen("libanl.so.1", RTLD_NOW);
    pass(&ball, &got, sizeof ball, NULL);
    CHECK(got == ball && library && !dlclose(library));
    CHECK(!dlopen("libanl.so.1", RTLD_NOW | RTLD_NOLOAD));
    close_pair();
}

CASE(messages_go_between_a_gpu_and_either_kind_of_memory) {
    use_gpu(0);
    open_pair(0);
    size_t lengths[] = {1, 5000, BIG};
    for (int n = 0; n < 9; n++) {
        size_t len = lengths[n / 3];
        int from_gpu = n % 3 != 0, to_gpu = n % 3 != 1;
        uint8_t *from = pattern_on(from_gpu, len, n), *to = pattern_on(to_gpu, len, 99);
        byway_request request;
        byway_status status;
        OK(byway_isend(near.endpoint, near.peer, TAG, from, len, NULL, &request));
        OK(byway_recv(far.endpoint, far.peer, TAG, to, len, &status, n % 2 ? FOREVER : PATIENTLY));
        await(near, request);
        CHECK(status.len == len && has_pattern_on(to_gpu, to, len, n));
        free_on(from_gpu, from), free_on(to_gpu, to);
    }
    CHECK(counter(near, "\"gpu_staged\"") > 0 && counter(near, "\"gpu_rdma\"") == 0);

    /* The copy is made at once, so the memory can go. */
    uint8_t *from = gpu_pattern(BIG, 3);
    void *got;
    OK(byway_send_copy(near.endpoint, near.peer, TAG, from, BIG));
    gpu_free(from);
    OK(byway_recv_alloc(far.endpoint, far.peer, TAG, 0, BIG, &got, NULL, PATIENTLY));
    CHECK(has_pattern(got, BIG, 3));
    free(got);

    byway_request request;
    from = gpu_pattern(BIG, 4);
    OK(byway_isend(near.endpoint, near.peer, TAG, from, BIG, NULL, &request));
    OK(byway_recv_alloc(far.endpoint, far.peer, TAG, 0, BIG, &got, NULL, PATIENTLY));
    await(near, request);
    CHECK(has_pattern(got, BIG, 4));
    free(got);
    close_pair();
}

CASE(layouts_pick_blocks_of_gpu_memory) {
    use_gpu(0);
    open_pair(0);
    for (size_t block = 8; block <= 1024; block *= 128) {
        enum { ROWS = 50 };
        size_t len = ROWS * 3 * block;
        uint8_t *from = gpu_pattern(len, 1), *to = gpu_pattern(len, 2);
        uint8_t *source = pattern(len, 1), *expected = pattern(len, 2);
        byway_layout thirds = {block, 1, {{ROWS, 3 * block}}}, halves = {block, 1, {{ROWS, 2 * block}}};
        byway_request sent, received;
        OK(byway_irecv(far.endpoint, far.peer, TAG, to, len, OPTIONS(byway_recv_options, .layout = &halves), &received));
        OK(byway_isend(near.endpoint, near.peer, TAG, from + block, len - block,
                       OPTIONS(byway_send_options, .layout = &thirds), &sent));
        await(near, sent), await(far, received);
        for (size_t n = 0; n < ROWS; n++) memcpy(expected + 2 * n * block, source + (3 * n + 1) * block, block);
        uint8_t *got = download(to, len);
        CHECK(!memcmp(got, expected, len));
        free(got), free(source), free(expected);
    }
    close_pair();
}

CASE(a_send_carries_the_output_of_slow_work) {
    use_gpu(0);
    open_pair(0);
    CUstream stream = new_stream();
    for (int n = 0; n < 4; n++) {
        size_t len = n < 2 ? 8 : BIG;
        uint8_t *output = gpu_pattern(len, 1), *from = gpu_pattern(len, 2), *to = pattern(len, 3);
        stall(stream);
        queue_copy(stream, from, output, len);
        resume_soon();
        pass(from, to, len, n % 2 ? OPTIONS(byway_send_options, .after = stream) : NULL);
        CHECK(has_pattern(to, len, 1));
        free(to);
    }
    close_pair();
}

CASE(an_operation_waits_only_for_the_work_that_it_names) {
    use_gpu(0);
    open_pair(0);
    CUstream busy = new_stream(), idle = new_stream();
    uint8_t *ours = gpu_pattern(PAGE, 1), *theirs = pattern(PAGE, 2);
    byway_window *local = window_over(near, ours, PAGE);
    send_key(far, window_over(far, theirs, PAGE));
    byway_remote *remote = receive_key(near);
    byway_pages *pages;
    OK(byway_pages_by_range(&(byway_range){0, 0, PAGE}, 1, &pages));
    byway_part part = {local, remote, pages};
    /* The first use of a GPU may wait for all its work. */
    pass(ours, theirs, PAGE, NULL);

    byway_stream orders[] = {NULL, busy, idle, BYWAY_AFTER_NOTHING};
    for (int n = 0; n < 20; n++) {
        byway_stream after = orders[n % 4];
        byway_request request;
        stall(busy);
        switch (n / 4) {
        case 0:
            OK(byway_isend(near.endpoint, near.peer, TAG, ours, PAGE, OPTIONS(byway_send_options, .after = after), &request));
            break;
        case 1:
            OK(byway_irecv(near.endpoint, near.peer, TAG, ours, PAGE, OPTIONS(byway_recv_options, .after = after), &request));
            OK(byway_send_copy(far.endpoint, far.peer, TAG, theirs, PAGE));
            break;
        case 2:
            OK(byway_iput(remote, 0, ours, PAGE, OPTIONS(byway_access_options, .after = after), &request));
            break;
        case 3:
            OK(byway_iget(remote, 0, ours, PAGE, OPTIONS(byway_access_options, .after = after), &request));
            break;
        default:
            OK(byway_itransfer_after(BYWAY_WRITE, &part, 1, NULL, after, FOREVER, &request));
        }
        int must_wait = n % 4 < 2;
        GIVES(must_wait ? BYWAY_PENDING : BYWAY_OK,
              byway_wait(near.endpoint, request, NULL, must_wait ? BRIEFLY : PATIENTLY));
        resume();
        if (must_wait) await(near, request);
        synchronize(busy);
    }
    byway_pages_free(pages);
    close_pair();
    free(theirs);
}

CASE(a_held_stream_sees_what_its_request_received) {
    use_gpu(0);
    open_pair(0);
    CUstream stream = new_stream();
    uint8_t *sent = pattern(BIG, 1), *to = gpu_pattern(BIG, 2), *result = gpu_pattern(BIG, 3);
    byway_request request, sending;
    OK(byway_irecv(far.endpoint, far.peer, TAG, to, BIG, NULL, &request));
    INVALID("GPU -1", byway_hold_stream(far.endpoint, request, -1, stream));
    INVALID("GPU", byway_hold_stream(far.endpoint, request, 99, stream));
    INVALID("not a stream", byway_hold_stream(far.endpoint, request, 0, BYWAY_AFTER_NOTHING));
    OK(byway_hold_stream(far.endpoint, request, 0, stream));
    queue_copy(stream, result, to, BIG);
    GIVES(BYWAY_PENDING, byway_wait(far.endpoint, request, NULL, BRIEFLY));
    CHECK(!is_idle(stream));
    /* Nobody calls Byway while the stream is waited for. */
    OK(byway_isend(near.endpoint, near.peer, TAG, sent, BIG, NULL, &sending));
    synchronize(stream);
    CHECK(gpu_has_pattern(result, BIG, 1));
    await(far, request), await(near, sending);
    INVALID("outcome has been taken", byway_hold_stream(far.endpoint, request, 0, stream));

    /* A request that is cancelled lets go too, as does one that ends with its endpoint. */
    OK(byway_irecv(far.endpoint, far.peer, TAG, to, BIG, NULL, &request));
    OK(byway_hold_stream(far.endpoint, request, 0, stream));
    OK(byway_cancel(far.endpoint, request));
    synchronize(stream);
    GIVES(BYWAY_ERR_CANCELLED, byway_test(far.endpoint, request, NULL));
    OK(byway_irecv(far.endpoint, far.peer, TAG, to, BIG, NULL, &request));
    OK(byway_hold_stream(far.endpoint, request, 0, stream));
    close_pair();
    synchronize(stream);
    free(sent);
}

/* Offers a window on a GPU and one on the host, in which its peer leaves the pattern of seed 5. */
ROLE(owner_of_both_kinds) {
    Side side = meet_parent();
    use_gpu(0);
    for (int is_gpu = 0; is_gpu < 2; is_gpu++) {
        uint8_t *memory = pattern_on(is_gpu, BIG, 1);
        byway_window *window = window_over(side, memory, BIG);
        send_key(side, window);
        OK(byway_recv(side.endpoint, side.peer, TAG, NULL, 0, NULL, PATIENTLY));
        CHECK(has_pattern_on(is_gpu, memory, BIG, 5));
        OK(byway_window_free(window, PATIENTLY));
        free_on(is_gpu, memory);
    }
    OK(byway_close(side.endpoint));
}

CASE(puts_gets_and_pages_reach_another_process) {
    OK(byway_open(NULL, &near.endpoint));
    pid_t owner = start("owner_of_both_kinds", &near);
    use_gpu(0);
    enum { PAGES = BIG / PAGE };
    int32_t forwards[PAGES], backwards[PAGES];
    for (int n = 0; n < PAGES; n++) forwards[n] = backwards[PAGES - 1 - n] = n;
    byway_paging paging = BYWAY_PAGING(PAGE);
    byway_pages *pages;
    OK(byway_pages_by_index(&paging, forwards, &paging, backwards, PAGES, BYWAY_INT32, &pages));

    for (int window = 0; window < 2; window++) {
        byway_remote *remote = receive_key(near);
        for (int is_gpu = 0; is_gpu < 2; is_gpu++) {
            uint8_t *ours = pattern_on(is_gpu, BIG, 2), *last = pattern_on(is_gpu, BIG, 5);
            OK(byway_get(remote, 0, ours, BIG, NULL, FOREVER));
            CHECK(has_pattern_on(is_gpu, ours, BIG, is_gpu ? 5 : 1));

            byway_part part = {window_over(near, ours, BIG), remote, pages};
            OK(byway_transfer(BYWAY_READ, &part, 1, NULL, FOREVER));
            CHECK(has_pattern_on(is_gpu, ours + BIG - PAGE, PAGE, is_gpu ? 5 : 1));
            OK(byway_put(remote, 0, last, BIG, NULL, FOREVER));
            OK(byway_flush(near.endpoint, near.peer, FOREVER));
            if (is_gpu) OK(byway_transfer(BYWAY_WRITE, &part, 1, &(byway_notification){TAG, NULL, 0}, FOREVER));
            OK(byway_window_free(part.local, PATIENTLY));
            free_on(is_gpu, ours), free_on(is_gpu, last);
        }
    }
    CHECK((counter(near, "\"gpu_ipc\"") > 0) == !strcmp(getenv("BYWAY_BTL"), "sm"));
    finish(owner);
    byway_pages_free(pages);
    OK(byway_close(near.endpoint));
}

#define REFUSES(name, call) INVALID("`" #name "` is GPU memory", call)

CASE(what_a_gpu_cannot_do_is_refused_by_name) {
    open_pair(0);
    use_gpu(0);
    uint8_t *gpu = gpu_pattern(PAGE, 1);
    int64_t word = 0;
    byway_type type = BYWAY_INT64;
    byway_window *window;
    byway_group *group;
    byway_pages *pages;
    byway_paging paging = BYWAY_PAGING(8);
    OK(byway_window_allocate(far.endpoint, 8, NULL, &window));
    send_key(far, window);
    byway_remote *remote = receive_key(near);
    OK(byway_group_create(near.endpoint, 1, &near.peer, 1, 0, &group));

    REFUSES(operands, byway_accumulate(remote, 0, gpu, 8, type, BYWAY_SUM, NULL, FOREVER));
    REFUSES(options->old, byway_accumulate(remote, 0, &word, 8, type, BYWAY_SUM, OPTIONS(byway_access_options, .old = gpu), FOREVER));
    REFUSES(options->scalar, byway_accumulate(remote, 0, &word, 8, type, BYWAY_SCALED_SUM, OPTIONS(byway_access_options, .scalar = gpu), FOREVER));
    REFUSES(operand, byway_fetch_op(remote, 0, type, BYWAY_SUM, gpu, &word, FOREVER));
    REFUSES(old, byway_fetch_op(remote, 0, type, BYWAY_SUM, &word, gpu, FOREVER));
    REFUSES(expected, byway_compare_swap(remote, 0, type, gpu, &word, &word, FOREVER));
    REFUSES(desired, byway_compare_swap(remote, 0, type, &word, gpu, &word, FOREVER));
    REFUSES(output_counts, byway_collective_run(group, OPTIONS(byway_collective, .kind = BYWAY_GATHERV, .output_counts = (size_t *)gpu), FOREVER));
    REFUSES(local_indices, byway_pages_by_index(&paging, gpu, &paging, &word, 1, type, &pages));
    REFUSES(remote_indices, byway_pages_by_index(&paging, &word, &paging, gpu, 1, type, &pages));
    REFUSES(ranges, byway_pages_by_range((byway_range *)gpu, 1, &pages));
    OK(byway_pages_by_range(NULL, 0, &pages));
    byway_part part = {window_over(near, &word, 8), remote, pages};
    REFUSES(notification->data, byway_transfer(BYWAY_READ, &part, 1, &(byway_notification){TAG, gpu, 8}, FOREVER));
    byway_pages_free(pages);

    INVALID("`data`: ", byway_send(near.endpoint, near.peer, TAG, gpu, 1 << 30, FOREVER));
    INVALID("`memory`: ", byway_window_over(far.endpoint, &word, 8, OPTIONS(byway_window_options, .flags = BYWAY_ON_GPU), &window));
    INVALID("GPU memory", byway_window_over(far.endpoint, gpu, 8, OPTIONS(byway_window_options, .flags = BYWAY_NIC_ATOMICS), &window));
    send_key(far, window_over(far, gpu, PAGE));
    remote = receive_key(near);
    INVALID("GPU", byway_fetch_op(remote, 0, type, BYWAY_SUM, &word, &word, FOREVER));
    INVALID("GPU", byway_accumulate(remote, 0, &word, 8, type, BYWAY_SUM, NULL, FOREVER));
    CHECK(gpu_has_pattern(gpu, PAGE, 1));
    close_pair();
}
