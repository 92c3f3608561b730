/* Regions, RMA and atomics. The target makes no call unless a case says so. */
#include "rig.h"

#define WRITE (FI_RMA | FI_WRITE)
#define READ (FI_RMA | FI_READ)
#define FETCH (FI_ATOMIC | FI_READ)

CASE(a_write_is_in_place_when_it_completes_and_can_be_read_back) {
    pair((struct wish){.counted = FI_READ | FI_WRITE});
    char *memory = calloc(4 * LONG, 1), *in = malloc(4 * LONG);
    struct fid_mr *region = expose(&b, memory + 1, 4 * LONG - 1, REMOTE, 42);
    size_t lengths[] = {0, 1, 5000, 3 * LONG + 1};
    for (int i = 0; i < 4; i++) {
        size_t len = lengths[i];
        OK(fi_write(a.ep, noise(len), len, NULL, a.peer, 6, 42, CONTEXT(1)));
        success(&a, 1, WRITE);
        TRUE(is_noise(memory + 7, len) && memory[6] == 0 && memory[7 + len] == 0);
        struct iovec near = {in, len};
        struct fi_rma_iov far = {6, len, 42};
        OK(fi_readmsg(a.ep, &(struct fi_msg_rma){&near, NULL, 1, a.peer, &far, 1, CONTEXT(2)}, 0));
        success(&a, 2, READ);
        TRUE(is_noise(in, len));
    }
    EQ(fi_cntr_read(a.counter), 8);
    OK(fi_close(&region->fid));
}

CASE(injected_writes_are_counted_and_their_data_reaches_the_targets_queue) {
    pair((struct wish){.counted = FI_WRITE});
    int memory[100] = {0};
    struct fid_mr *region = expose(&b, memory, sizeof memory, FI_REMOTE_WRITE, 0);
    for (int n = 0; n < 99; n++) OK(fi_inject_write(a.ep, &n, sizeof n, a.peer, n * sizeof n, 0));
    OK(fi_inject_writedata(a.ep, &(int){99}, 4, 0xda7a, a.peer, 99 * 4, 0));
    OK(fi_cntr_wait(a.counter, 100, 20000));
    struct fi_cq_tagged_entry entry = success(&b, 0, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    TRUE(entry.data == 0xda7a && entry.len == 4);
    for (int n = 0; n < 100; n++) EQ(memory[n], n);
    silence(&a), silence(&b);
    OK(fi_close(&region->fid));
}

CASE(an_access_that_its_region_does_not_allow_fails_alone) {
    pair((struct wish){.counted = FI_READ | FI_WRITE});
    uint64_t memory[2] = {1, 2}, word = 9;
    struct fid_mr *readable = expose(&b, memory, 8, FI_REMOTE_READ, 1);
    struct fid_mr *writable = expose(&b, memory + 1, 8, FI_REMOTE_WRITE, 2);
    struct fid_mr *local = expose(&b, memory, 16, FI_READ | FI_WRITE, 3), *none;
    EQ(fi_mr_reg(b.domain, memory, 8, REMOTE, 0, 1, 0, &none, NULL), -FI_ENOKEY);
    EQ(fi_mr_reg(b.domain, NULL, SIZE_MAX, REMOTE, 0, 4, 0, &none, NULL), -FI_EINVAL);

    OK(fi_write(a.ep, &word, 8, NULL, a.peer, 0, 3, CONTEXT(1)));
    OK(fi_write(a.ep, &word, 8, NULL, a.peer, 0, 1, CONTEXT(2)));
    OK(fi_read(a.ep, &word, 8, NULL, a.peer, 0, 2, CONTEXT(3)));
    OK(fi_write(a.ep, &word, 8, NULL, a.peer, 1, 2, CONTEXT(4)));
    OK(fi_write(a.ep, &word, 8, NULL, a.peer, -4, 2, CONTEXT(5)));
    OK(fi_fetch_atomic(a.ep, &word, 1, NULL, &word, NULL, a.peer, 0, 2, FI_UINT64, FI_SUM,
                       CONTEXT(6)));
    OK(fi_atomic(a.ep, &word, 1, NULL, a.peer, 2, 2, FI_UINT32, FI_SUM, CONTEXT(7)));
    OK(fi_read(a.ep, &word, 8, NULL, a.peer, 0, 1, CONTEXT(8)));
    int found[9] = {0}, expected[9] = {[1] = FI_ENOKEY, [2 ... 6] = FI_EACCES, [7] = FI_EINVAL};
    for (int n = 0; n < 8; n++) {
        struct fi_cq_err_entry entry = {0};
        if (fi_cq_sread(a.cq, &entry, 1, NULL, 20000) != 1) EQ(fi_cq_readerr(a.cq, &entry, 0), 1);
        found[(uintptr_t)entry.op_context] = entry.err;
    }
    for (int n = 1; n <= 8; n++) EQ(found[n], expected[n]);
    TRUE(word == 1 && memory[0] == 1 && memory[1] == 2 && fi_cntr_readerr(a.counter) == 7);
    OK(fi_close(&readable->fid) | fi_close(&writable->fid) | fi_close(&local->fid));
}

CASE(a_closed_regions_key_is_dead_until_it_names_another) {
    pair((struct wish){0});
    int memory[40] = {0};
    for (int n = 0; n < 40; n++) {
        struct fid_mr *region = expose(&b, &memory[n], 4, REMOTE, n / 2);
        OK(fi_write(a.ep, &n, 4, NULL, a.peer, 0, n / 2, CONTEXT(1)));
        success(&a, 1, WRITE);
        OK(fi_close(&region->fid));
    }
    OK(fi_write(a.ep, "bad", 4, NULL, a.peer, 0, 19, CONTEXT(2)));
    failure(&a, 2, FI_ENOKEY);
    for (int n = 0; n < 40; n++) EQ(memory[n], n);
}

CASE(a_region_is_open_through_every_endpoint_of_its_domain) {
    pair((struct wish){0});
    uint64_t sum = 0, one = 1;
    struct fid_mr *region = expose(&b, &sum, 8, REMOTE, 1);
    struct fid_ep *late;
    char name[NAME_LEN];
    fi_addr_t peers[2] = {a.peer};
    OK(fi_endpoint(b.domain, b.info, &late, NULL));
    OK(fi_ep_bind(late, &b.av->fid, 0) | fi_ep_bind(late, &b.cq->fid, FI_RECV) | fi_enable(late));
    OK(fi_getname(&late->fid, name, &(size_t){NAME_LEN}));
    EQ(fi_av_insert(a.av, name, 1, &peers[1], 0, NULL), 1);
    for (int n = 0; n < 4000; n++)
        OK(fi_atomic(a.ep, &one, 1, NULL, peers[n % 2], 0, 1, FI_UINT64, FI_SUM, CONTEXT(1)));
    for (int n = 0; n < 4000; n++) success(&a, 1, FI_ATOMIC | FI_WRITE);
    EQ(sum, 4000);
    OK(fi_close(&late->fid) | fi_close(&region->fid));
}

CASE(an_atomic_read_stores_nothing) {
    pair((struct wish){0});
    /* A store to it would be a segmentation fault. */
    static const uint64_t constant = 77;
    uint64_t found = 0;
    struct fid_mr *region = expose(&b, (void *)&constant, 8, FI_REMOTE_READ, 1);
    OK(fi_fetch_atomic(a.ep, NULL, 1, NULL, &found, NULL, a.peer, 0, 1, FI_UINT64, FI_ATOMIC_READ,
                       NULL));
    success(&a, 0, FETCH);
    EQ(found, 77);
    OK(fi_close(&region->fid));
}

/* Combines {6, 3} into {5, 12}, and then reads the result. */
#define COMBINE(type, datatype, op, first, second)                                                 \
    do {                                                                                           \
        type *target = memory, operands[] = {6, 3}, old[2], now[2];                                \
        target[0] = 5, target[1] = 12;                                                             \
        OK(fi_fetch_atomic(a.ep, operands, 2, NULL, old, NULL, a.peer, 0, 1, datatype, op, NULL)); \
        OK(fi_fetch_atomic(a.ep, NULL, 2, NULL, now, NULL, a.peer, 0, 1, datatype, FI_ATOMIC_READ, \
                           NULL));                                                                 \
        success(&a, 0, FETCH), success(&a, 0, FETCH);                                              \
        TRUE(old[0] == 5 && old[1] == 12 && now[0] == first && now[1] == second);                  \
    } while (0)

#define ARITHMETIC(type, datatype)                                                                 \
    COMBINE(type, datatype, FI_MIN, 5, 3);                                                         \
    COMBINE(type, datatype, FI_MAX, 6, 12);                                                        \
    COMBINE(type, datatype, FI_SUM, 11, 15);                                                       \
    COMBINE(type, datatype, FI_PROD, 30, 36);                                                      \
    COMBINE(type, datatype, FI_ATOMIC_WRITE, 6, 3)

/* The maximum with all ones shows whether the type is signed. */
#define INTEGER(type, datatype)                                                                    \
    ARITHMETIC(type, datatype);                                                                    \
    COMBINE(type, datatype, FI_BAND, 4, 0);                                                        \
    COMBINE(type, datatype, FI_BOR, 7, 15);                                                        \
    COMBINE(type, datatype, FI_BXOR, 3, 15);                                                       \
    for (type expected = 2, ones = -1, old; expected <= 3; expected++) {                           \
        OK(fi_compare_atomic(a.ep, &(type){9}, 1, NULL, &expected, NULL, &old, NULL, a.peer, 0, 1, \
                             datatype, FI_CSWAP, NULL));                                           \
        success(&a, 0, FETCH);                                                                     \
        TRUE(old == 3 && *(type *)memory == (expected == 3 ? 9 : 3));                              \
        OK(fi_atomic(a.ep, &ones, 1, NULL, a.peer, sizeof ones, 1, datatype, FI_MAX, NULL));       \
        success(&a, 0, FI_ATOMIC | FI_WRITE);                                                      \
        TRUE(((type *)memory)[1] == (ones > 15 ? ones : 15));                                      \
    }

CASE(every_valid_atomic_gives_the_right_values) {
    pair((struct wish){0});
    void *memory = malloc(16);
    struct fid_mr *region = expose(&b, memory, 16, REMOTE, 1);
    INTEGER(int8_t, FI_INT8) INTEGER(uint8_t, FI_UINT8);
    INTEGER(int16_t, FI_INT16) INTEGER(uint16_t, FI_UINT16);
    INTEGER(int32_t, FI_INT32) INTEGER(uint32_t, FI_UINT32);
    INTEGER(int64_t, FI_INT64) INTEGER(uint64_t, FI_UINT64);
    ARITHMETIC(float, FI_FLOAT);
    ARITHMETIC(double, FI_DOUBLE);

    int valid[3] = {0};
    size_t count;
    for (enum fi_datatype type = FI_INT8; type <= FI_LONG_DOUBLE_COMPLEX; type++) {
        for (enum fi_op op = FI_MIN; op <= FI_MSWAP; op++) {
            valid[0] += fi_atomicvalid(a.ep, type, op, &count) == 0;
            valid[1] += fi_fetch_atomicvalid(a.ep, type, op, &count) == 0;
            valid[2] += fi_compare_atomicvalid(a.ep, type, op, &count) == 0;
        }
    }
    TRUE(valid[0] == 8 * 8 + 2 * 5 && valid[1] == valid[0] + 10 && valid[2] == 8);
    struct fi_atomic_attr most;
    OK(fi_query_atomic(a.domain, FI_DOUBLE, FI_SUM, &most, FI_FETCH_ATOMIC));
    EQ(most.size, 8);
    EQ(fi_inject_atomic(a.ep, memory, 1, a.peer, 0, 1, FI_FLOAT, FI_BOR), -FI_EOPNOTSUPP);
    EQ(fi_atomic(a.ep, memory, most.count + 1, NULL, a.peer, 0, 1, FI_DOUBLE, FI_SUM, NULL),
       -FI_EMSGSIZE);
    OK(fi_close(&region->fid));
}

/* The regions start off alignment, overlap, and are each new when first used. */
CASE(atomics_keep_their_order_across_regions) {
    pair((struct wish){0});
    uint64_t memory[2] = {0}, old[8];
    struct fid_mr *regions[8];
    for (int n = 0; n < 8; n++) regions[n] = expose(&b, (char *)memory + n, 16 - n, REMOTE, n);
    for (uint64_t n = 0; n < 8; n++) {
        OK(fi_inject_atomic(a.ep, &n, 1, a.peer, 8 - n, n, FI_UINT64, FI_ATOMIC_WRITE));
        struct fi_rma_ioc far = {8, 1, 0};
        struct fi_msg_atomic read = {NULL, NULL, 0, a.peer, &far, 1, FI_UINT64, FI_ATOMIC_READ};
        OK(fi_fetch_atomicmsg(a.ep, &read, &(struct fi_ioc){&old[n], 1}, NULL, 1, 0));
    }
    for (int n = 0; n < 8; n++) success(&a, 0, FETCH);
    for (int n = 0; n < 8; n++) EQ(old[n], n);
    for (int n = 0; n < 8; n++) OK(fi_close(&regions[n]->fid));
}

CASE(closing_delivers_injected_accesses_even_the_first_by_a_key) {
    pair((struct wish){0});
    uint64_t memory[2] = {0, 2};
    struct fid_mr *first = expose(&b, memory, 8, REMOTE, 1);
    struct fid_mr *second = expose(&b, memory + 1, 8, REMOTE, 2);
    OK(fi_inject_writedata(a.ep, &(uint64_t){7}, 8, 0xda7a, a.peer, 0, 1));
    OK(fi_inject_atomic(a.ep, &(uint64_t){3}, 1, a.peer, 0, 2, FI_UINT64, FI_SUM));
    close_side(&a);
    TRUE(memory[0] == 7 && memory[1] == 5);
    EQ(success(&b, 0, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA).data, 0xda7a);
    OK(fi_close(&first->fid) | fi_close(&second->fid));
}

CASE(closing_at_once_delivers_an_injected_write_whose_peer_has_yet_to_connect) {
    pair((struct wish){0});
    uint64_t memory[2] = {0, 2};
    struct fid_mr *region = expose(&b, memory, 16, REMOTE, 1);
    OK(fi_inject_write(a.ep, &(uint64_t){7}, 8, a.peer, 0, 1));
    OK(fi_inject_atomic(a.ep, &(uint64_t){3}, 1, a.peer, 8, 1, FI_UINT64, FI_SUM));
    close_side(&a);
    TRUE(memory[0] == 7 && memory[1] == 5);
    OK(fi_close(&region->fid));
}

#define PATIENTLY(call)                                                                            \
    for (ssize_t code; (code = call) != 0; fi_cntr_read(a.counter)) EQ(code, -FI_EAGAIN)

CASE(a_full_backlog_refuses_a_call_and_only_delays_what_was_accepted) {
    pair((struct wish){.counted = FI_WRITE, .bind_flags = FI_SELECTIVE_COMPLETION});
    uint64_t memory[2] = {0};
    struct fid_mr *region = expose(&b, memory, 16, REMOTE, 1);
    settle(&a, &b);
    OK(tsendmsg(&a, "", 0, 0, 1, FI_MATCH_COMPLETE | FI_COMPLETION));
    ssize_t sent, unmatched = 0;
    while ((sent = tsendmsg(&a, "", 0, 0, 0, FI_MATCH_COMPLETE)) == 0) unmatched++;
    EQ(sent, -FI_EAGAIN);
    EQ(fi_inject_write(a.ep, "refused", 8, a.peer, 0, 1), -FI_EAGAIN);
    silence(&a);

    /* The one place that this frees serves to fetch the key, and then for each access in turn. */
    OK(trecvmsg(&b, NULL, 0, 0, 0, 0));
    success(&a, 1, TSEND);
    for (uint64_t n = 1; n <= 8; n++)
        PATIENTLY(fi_inject_atomic(a.ep, &n, 1, a.peer, 0, 1, FI_UINT64, FI_ATOMIC_WRITE));
    PATIENTLY(fi_inject_writedata(a.ep, &(uint64_t){9}, 8, 0xda7a, a.peer, 8, 1));
    /* A send takes the place back, before the write's data can be sent to the target's queue. */
    while ((sent = tsendmsg(&a, "", 0, 0, 0, FI_MATCH_COMPLETE)) == -FI_EAGAIN) usleep(10000);
    OK(sent);
    unmatched++;
    TRUE(fi_cntr_wait(a.counter, 9, 500) != -FI_EAVAIL);
    while (unmatched--) OK(trecvmsg(&b, NULL, 0, 0, 0, 0));
    OK(fi_cntr_wait(a.counter, 9, 60000));
    EQ(success(&b, 0, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA).data, 0xda7a);
    TRUE(memory[0] == 8 && memory[1] == 9 && fi_cntr_readerr(a.counter) == 0);
    OK(fi_close(&region->fid));
}
