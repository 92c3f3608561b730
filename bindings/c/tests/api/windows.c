/* Windows, keys and one-sided access. */
#include "rig.h"

static byway_window *window;
static byway_remote *remote;

/* Gives `far` a window, over `memory` if there is any, which `near` attaches. */
static void *open_window(void *memory, size_t len) {
    open_pair(0);
    OK(memory ? byway_window_over(far.endpoint, memory, len, NULL, &window)
              : byway_window_allocate(far.endpoint, len, NULL, &window));
    send_key(far, window);
    remote = receive_key(near);
    CHECK(byway_window_len(window) == len && byway_remote_len(remote) == len);
    CHECK(byway_remote_owner(remote) == near.peer);
    return byway_window_data(window);
}

static void close_window(void) {
    OK(byway_detach(remote));
    OK(byway_window_free(window, PATIENTLY));
    close_pair();
}

CASE(puts_and_gets_reach_both_kinds_of_window) {
    uint8_t *own = calloc(1, LONG + 8), *sent = pattern(LONG, 3), *got = malloc(LONG);
    for (int is_own = 0; is_own < 2; is_own++) {
        uint8_t *bytes = open_window(is_own ? own : NULL, LONG + 8);
        byway_request request;
        byway_status status;
        CHECK((bytes == own) == is_own);
        OK(byway_put(remote, 8, sent, LONG, NULL, FOREVER));
        OK(byway_flush(near.endpoint, near.peer, FOREVER));
        CHECK(has_pattern(bytes + 8, LONG, 3));
        OK(byway_get(remote, 8, memset(got, 0, LONG), LONG, NULL, PATIENTLY));
        CHECK(has_pattern(got, LONG, 3));

        OK(byway_iput(remote, 0, "8 bytes", 8, NULL, &request));
        OK(byway_flush(near.endpoint, BYWAY_ANY_PEER, PATIENTLY));
        OK(byway_test(near.endpoint, request, &status));
        CHECK(status.peer == near.peer && status.len == 8);
        OK(byway_iget(remote, 0, got, 8, NULL, &request));
        OK(byway_wait(near.endpoint, request, NULL, FOREVER));
        CHECK(!strcmp((char *)got, "8 bytes"));
        close_window();
    }
    free(own), free(sent), free(got);
}

CASE(either_end_of_an_access_may_be_strided) {
    double matrix[3][4] = {{0}}, spread[5] = {1, 0, 2, 0, 3}, packed[3], half = 0.5;
    byway_layout column = {8, 1, {{3, 32}}}, alternate = {8, 1, {{3, 16}}};
    byway_request request;
    open_window(matrix, sizeof matrix);
    OK(byway_put(remote, 8, spread, sizeof spread,
                 OPTIONS(byway_access_options, .local = &alternate, .remote = &column), FOREVER));
    OK(byway_flush(near.endpoint, near.peer, FOREVER));
    OK(byway_iaccumulate(remote, 8, spread, sizeof spread, BYWAY_DOUBLE, BYWAY_SCALED_SUM,
                         OPTIONS(byway_access_options, .local = &alternate, .remote = &column,
                                 .scalar = &half, .old = packed), &request));
    OK(byway_wait(near.endpoint, request, NULL, FOREVER));
    CHECK(packed[0] == 1 && packed[1] == 2 && packed[2] == 3);
    OK(byway_get(remote, 8, packed, sizeof packed, OPTIONS(byway_access_options, .remote = &column), FOREVER));
    CHECK(packed[0] == 1.5 && packed[2] == 4.5 && matrix[1][1] == 3 && matrix[1][2] == 0);
    close_window();
}

/* The sum shows the type's width, and the minimum whether it has a sign. */
#define TRY_TYPE(type, name)                                                                       \
    do {                                                                                           \
        type *number = memset(bytes, 0, 16), five = 5, less = (type)-1, old;                       \
        OK(byway_accumulate(remote, 0, &five, sizeof five, name, BYWAY_SUM, NULL, FOREVER));       \
        OK(byway_fetch_op(remote, 0, name, BYWAY_SUM, &less, &old, FOREVER));                      \
        CHECK(old == 5 && number[0] == 4 && number[1] == 0);                                       \
        OK(byway_fetch_op(remote, 0, name, BYWAY_MIN, &less, &old, FOREVER));                      \
        CHECK(number[0] == (less < five ? less : 4));                                              \
    } while (0)

CASE(atomics_work_on_every_type_and_operation) {
    void *bytes = open_window(NULL, 16);
    TRY_TYPE(int8_t, BYWAY_INT8);
    TRY_TYPE(uint8_t, BYWAY_UINT8);
    TRY_TYPE(int16_t, BYWAY_INT16);
    TRY_TYPE(uint16_t, BYWAY_UINT16);
    TRY_TYPE(int32_t, BYWAY_INT32);
    TRY_TYPE(uint32_t, BYWAY_UINT32);
    TRY_TYPE(int64_t, BYWAY_INT64);
    TRY_TYPE(uint64_t, BYWAY_UINT64);
    TRY_TYPE(float, BYWAY_FLOAT);
    TRY_TYPE(double, BYWAY_DOUBLE);

    /* These bits are 1 as a binary16 and 2^-7 as a bfloat16, and each sum doubles that. */
    uint16_t *halves = memset(bytes, 0, 16), operands[] = {0x3c00, 0x3c00}, before;
    OK(byway_accumulate(remote, 0, operands, 4, BYWAY_FLOAT16, BYWAY_SUM, NULL, FOREVER));
    OK(byway_fetch_op(remote, 0, BYWAY_FLOAT16, BYWAY_SUM, operands, &before, FOREVER));
    OK(byway_fetch_op(remote, 2, BYWAY_BFLOAT16, BYWAY_SUM, operands, &before, FOREVER));
    CHECK(before == 0x3c00 && halves[0] == 0x4000 && halves[1] == 0x3c80);

    int32_t *number = bytes, twelve = 12, ten = 10, old;
    int32_t results[][2] = {{BYWAY_SUM, 22},    {BYWAY_PRODUCT, 120}, {BYWAY_MIN, 10},
                            {BYWAY_MAX, 12},    {BYWAY_AND, 8},       {BYWAY_OR, 14},
                            {BYWAY_XOR, 6},     {BYWAY_REPLACE, 10},  {BYWAY_NO_OP, 12},
                            {BYWAY_SCALED_SUM, 132}, {BYWAY_REPLACE_IF, 10}};
    for (int n = 0; n < 11; n++) {
        *number = 12;
        OK(byway_accumulate(remote, 0, &ten, 4, BYWAY_INT32, results[n][0],
                            OPTIONS(byway_access_options, .scalar = &twelve, .old = &old), FOREVER));
        CHECK(old == 12 && *number == results[n][1]);
    }
    OK(byway_compare_swap(remote, 0, BYWAY_INT32, &twelve, &twelve, &old, FOREVER));
    CHECK(old == 10 && *number == 10);
    OK(byway_compare_swap(remote, 0, BYWAY_INT32, &old, &twelve, &old, FOREVER));
    CHECK(old == 10 && *number == 12);
    close_window();
}

CASE(a_bad_access_touches_nothing) {
    uint64_t *bytes = open_window(NULL, 16), words[3] = {1, 1, 1};
    byway_layout short_one = {4, 0, {{0}}};
    byway_request request = 1;
    byway_type type = BYWAY_UINT64;
    FAILS(BYWAY_ERR_OUTSIDE_WINDOW, "window of 16", byway_put(remote, 9, words, 8, NULL, FOREVER));
    GIVES(BYWAY_ERR_OUTSIDE_WINDOW, byway_iget(remote, SIZE_MAX, words, 8, NULL, &request));
    CHECK(request == BYWAY_NO_REQUEST);
    INVALID("holds 8 bytes", byway_put(remote, 0, words, 8, OPTIONS(byway_access_options, .remote = &short_one), 0));
    INVALID("multiples of 8", byway_accumulate(remote, 4, words, 8, type, BYWAY_SUM, NULL, 0));
    INVALID("multiples of 8", byway_accumulate(remote, 0, words, 12, type, BYWAY_SUM, NULL, 0));
    INVALID("multiples of 8", byway_accumulate(remote, 0, words, 8, type, BYWAY_SUM,
                                               OPTIONS(byway_access_options, .local = &short_one), 0));
    INVALID("aligned", byway_accumulate(remote, 0, (char *)words + 1, 8, type, BYWAY_SUM, NULL, 0));
    INVALID("scalar", byway_accumulate(remote, 0, words, 8, type, BYWAY_SCALED_SUM, NULL, 0));
    INVALID("not a byway_op", byway_accumulate(remote, 0, words, 8, type, 16, NULL, 0));
    INVALID("only for collectives", byway_accumulate(remote, 0, words, 8, type, BYWAY_MIN_LOC, NULL, 0));
    INVALID("type 13", byway_fetch_op(remote, 0, 13, BYWAY_SUM, words, words, 0));
    INVALID("scalar", byway_fetch_op(remote, 0, type, BYWAY_REPLACE_IF, words, words, 0));
    INVALID("integers", byway_fetch_op(remote, 0, BYWAY_DOUBLE, BYWAY_XOR, words, words, 0));
    OK(byway_flush(near.endpoint, near.peer, FOREVER));
    CHECK(bytes[0] == 0 && bytes[1] == 0 && words[0] == 1);
    close_window();
}

CASE(a_key_has_a_range_and_rights_until_it_is_revoked) {
    char *bytes = open_window(NULL, 64), word[4];
    byway_remote *reader, *again;
    byway_request request;
    byway_key key;
    strcpy(bytes + 32, "abc");
    GIVES(BYWAY_ERR_OUTSIDE_WINDOW, byway_window_key(window, 32, SIZE_MAX, BYWAY_READ, &key));
    INVALID("flags 0x100", byway_window_key(window, 0, 8, 0x101, &key));
    OK(byway_window_key(window, 32, 8, BYWAY_READ, &key));
    OK(byway_attach_by_id(near.endpoint, near.peer, key.id, &reader, PATIENTLY));
    OK(byway_iattach(near.endpoint, key.bytes, key.len, &again, &request));
    OK(byway_wait(near.endpoint, request, NULL, FOREVER));
    CHECK(byway_remote_len(reader) == 8 && byway_remote_len(again) == 8);
    OK(byway_get(again, 0, word, 4, NULL, FOREVER));
    CHECK(!strcmp(word, "abc"));
    FAILS(BYWAY_ERR_FORBIDDEN, "WRITE", byway_put(reader, 0, word, 4, NULL, FOREVER));
    OK(byway_detach(again));

    /* An attachment can be given up before its answer has come. */
    OK(byway_iattach(near.endpoint, key.bytes, key.len, &again, &request));
    OK(byway_detach(again));
    int result = byway_wait(near.endpoint, request, NULL, FOREVER);
    CHECK(result == BYWAY_OK || result == BYWAY_ERR_CANCELLED);

    void *copy = memcpy(malloc(key.len), key.bytes, key.len);
    OK(byway_revoke(window, key.id, FOREVER));
    GIVES(BYWAY_ERR_BAD_KEY, byway_revoke(window, key.id, FOREVER));
    GIVES(BYWAY_ERR_REVOKED, byway_get(reader, 0, word, 4, NULL, FOREVER));
    GIVES(BYWAY_ERR_BAD_KEY, byway_attach(near.endpoint, "no key", 6, &again, FOREVER));
    OK(byway_iattach(near.endpoint, copy, key.len, &again, &request));
    GIVES(BYWAY_ERR_BAD_KEY, byway_wait(near.endpoint, request, NULL, FOREVER));
    CHECK(byway_get(again, 0, word, 4, NULL, FOREVER) < 0);
    free(copy);
    close_window();
}

static int try_window(size_t len, const byway_window_options *options) {
    int result = byway_window_allocate(far.endpoint, len, options, &window);
    CHECK((result == BYWAY_OK) == (window != NULL));
    OK(byway_window_free(window, FOREVER));
    return result;
}

CASE(a_window_that_cannot_be_had_is_an_error) {
    char memory[8];
    open_pair(0);
    OK(try_window(0, NULL));
    GIVES(BYWAY_ERR_SYSTEM, try_window(SIZE_MAX, NULL));
    GIVES(BYWAY_ERR_SYSTEM, try_window((size_t)1 << 46, OPTIONS(byway_window_options, .flags = BYWAY_HUGE_PAGES)));
    GIVES(BYWAY_ERR_SYSTEM, try_window(8, OPTIONS(byway_window_options, .flags = BYWAY_ON_NODE, .numa_node = 999)));
    INVALID("NUMA", try_window(8, OPTIONS(byway_window_options, .flags = BYWAY_ON_NODE, .numa_node = UINT64_MAX)));
    CHECK(try_window(8, OPTIONS(byway_window_options, .flags = BYWAY_NIC_ATOMICS)) < 0);
    CHECK(strstr(byway_last_error(), "atomics") != NULL);
    INVALID("flags 0x1", byway_window_over(far.endpoint, memory, 8,
                                           OPTIONS(byway_window_options, .flags = BYWAY_HUGE_PAGES), &window));
    close_pair();
}

ROLE(hold_a_key) {
    Side side = meet_parent();
    receive_key(side);
    OK(byway_send(side.endpoint, side.peer, 1, "", 0, FOREVER));
    pause();
}

CASE(a_stopped_peer_keeps_a_window_in_use_until_it_is_cut_off) {
    Side side;
    void *memory = malloc(64);
    OK(byway_open(NULL, &side.endpoint));
    pid_t process = start("hold_a_key", &side);
    OK(byway_window_over(side.endpoint, memory, 64, NULL, &window));
    send_key(side, window);
    OK(byway_recv(side.endpoint, side.peer, 1, NULL, 0, NULL, FOREVER));
    stop(process);
    GIVES(BYWAY_ERR_TIMED_OUT, byway_window_free(window, BRIEFLY));
    OK(byway_cut_off(side.endpoint, side.peer));
    OK(byway_window_free(window, PATIENTLY));
    free(memory);
    kill_and_reap(process);
    OK(byway_close(side.endpoint));
}
