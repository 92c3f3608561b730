/* Tagged and untagged messages. */
#include "rig.h"

#include <pthread.h>

#define RECV (FI_MSG | FI_RECV)

CASE(messages_of_every_protocol_arrive_whole_with_their_tag_and_data) {
    pair((struct wish){0});
    size_t lengths[] = {0, 1, 4096, 8193, 100000, 3 * LONG + 5};
    for (int i = 0; i < 6; i++) {
        size_t len = lengths[i];
        void *out = noise(len), *in = calloc(len + 9, 1);
        OK(fi_trecv(b.ep, in, len + 9, NULL, FI_ADDR_UNSPEC, 0xab00, 0xff, CONTEXT(1)));
        OK(fi_tsenddata(a.ep, out, len, NULL, ~len, a.peer, 0xab00 + i, CONTEXT(2)));
        struct fi_cq_tagged_entry entry = success(&b, 1, TRECV | FI_REMOTE_CQ_DATA);
        TRUE(entry.len == len && entry.tag == 0xab00u + i && entry.data == ~len);
        TRUE(is_noise(in, len));
        success(&a, 2, TSEND);

        OK(fi_sendv(b.ep, &(struct iovec){out, len}, NULL, 1, b.peer, CONTEXT(3)));
        OK(fi_recvv(a.ep, &(struct iovec){memset(in, 0, len), len}, NULL, 1, a.peer, CONTEXT(4)));
        TRUE(success(&a, 4, RECV).len == len && is_noise(in, len));
        success(&b, 3, FI_MSG | FI_SEND);
    }
}

CASE(tagged_and_untagged_messages_never_match_each_other) {
    pair((struct wish){0});
    char tagged[2], untagged[2];
    OK(fi_trecv(b.ep, tagged, 2, NULL, FI_ADDR_UNSPEC, 0, ~0ull, CONTEXT(1)));
    OK(fi_recv(b.ep, untagged, 2, NULL, FI_ADDR_UNSPEC, CONTEXT(2)));
    OK(fi_injectdata(a.ep, "u", 2, 5, a.peer));
    OK(fi_tinject(a.ep, "t", 2, a.peer, 0));
    EQ(success(&b, 2, RECV | FI_REMOTE_CQ_DATA).data, 5);
    success(&b, 1, TRECV);
    TRUE(*tagged == 't' && *untagged == 'u');
}

CASE(a_source_counts_only_with_directed_receives) {
    for (int is_directed = 0; is_directed < 2; is_directed++) {
        pair((struct wish){.caps = FI_TAGGED | (is_directed ? FI_DIRECTED_RECV : 0)});
        fi_addr_t itself;
        EQ(fi_av_insert(b.av, b.name, 1, &itself, 0, NULL), 1);
        OK(fi_trecv(b.ep, NULL, 0, NULL, itself, 0, 0, CONTEXT(1)));
        OK(fi_trecv(b.ep, NULL, 0, NULL, b.peer, 0, 0, CONTEXT(2)));
        OK(fi_tinject(a.ep, NULL, 0, a.peer, 0));
        success(&b, is_directed ? 2 : 1, TRECV);
    }
}

/* They start before there is a connection, and outrun the credit. */
CASE(injected_buffers_are_free_at_once_and_arrive_in_order) {
    pair((struct wish){.counted = FI_SEND});
    int block[1024], count = 5000;
    for (int n = 0; n < count; n++) {
        block[0] = block[1023] = n;
        OK(fi_tinject(a.ep, block, sizeof block, a.peer, 0));
    }
    int(*found)[1024] = malloc(count * sizeof block);
    for (int n = 0; n < count; n++) OK(trecvmsg(&b, found[n], sizeof block, 0, 1, 0));
    for (int n = 0; n < count; n++) success(&b, 1, TRECV);
    for (int n = 0; n < count; n++) TRUE(found[n][0] == n && found[n][1023] == n);
    OK(fi_cntr_wait(a.counter, count, 20000));
    silence(&a);
}

CASE(a_flood_is_refused_until_it_has_drained) {
    pair((struct wish){0});
    ssize_t outcome;
    int sent = 0;
    while ((outcome = fi_tinject(a.ep, &sent, sizeof sent, a.peer, 0)) == 0) sent++;
    EQ(outcome, -FI_EAGAIN);
    TRUE(sent >= (int)a.info->tx_attr->size);
    int *found = malloc(sent * sizeof sent);
    for (int n = 0; n < sent; n++) OK(trecvmsg(&b, &found[n], sizeof sent, 0, 1, 0));
    for (int n = 0; n < sent; n++) success(&b, 1, TRECV);
    for (int n = 0; n < sent; n++) EQ(found[n], n);
    settle(&a, &b);
}

CASE(selective_completion_reports_what_was_asked_for_and_counts_everything) {
    pair((struct wish){.bind_flags = FI_SELECTIVE_COMPLETION, .counted = FI_SEND | FI_RECV});
    OK(tsendmsg(&a, "", 1, 0, 2, FI_COMPLETION | FI_INJECT));
    success(&a, 2, TSEND);
    OK(fi_tsend(a.ep, "", 1, NULL, a.peer, 0, CONTEXT(1)));
    uint64_t flags = FI_TRANSMIT | FI_COMPLETION;
    OK(fi_control(&a.ep->fid, FI_SETOPSFLAG, &flags));
    OK(fi_tsend(a.ep, "", 1, NULL, a.peer, 0, CONTEXT(3)));
    success(&a, 3, TSEND);
    EQ(fi_cntr_read(a.counter), 3);

    char byte;
    OK(trecvmsg(&b, &byte, 1, 0, 4, 0));
    OK(trecvmsg(&b, &byte, 1, 0, 5, FI_COMPLETION));
    OK(trecvmsg(&b, &byte, 0, 0, 6, 0));
    success(&b, 5, TRECV), failure(&b, 6, FI_ETRUNC);
    TRUE(fi_cntr_read(b.counter) == 2 && fi_cntr_readerr(b.counter) == 1);
}

CASE(a_send_completes_at_the_level_that_it_names) {
    pair((struct wish){.tx_flags = FI_DELIVERY_COMPLETE});
    OK(fi_tsend(a.ep, "delivered", 10, NULL, a.peer, 1, CONTEXT(1)));
    success(&a, 1, TSEND);
    /* A peek does not poll. */
    OK(trecvmsg(&b, NULL, 0, 1, 2, FI_PEEK));
    EQ(success(&b, 2, TRECV).len, 10);

    OK(tsendmsg(&a, "", 0, 2, 3, FI_MATCH_COMPLETE));
    settle(&a, &b), silence(&a);
    OK(trecvmsg(&b, NULL, 0, 2, 4, 0));
    success(&b, 4, TRECV), success(&a, 3, TSEND);
}

CASE(a_long_message_is_cut_and_says_by_how_much) {
    pair((struct wish){0});
    for (size_t len = 100; len <= LONG; len *= 100) {
        unsigned char *out = noise(len), in[11] = {0};
        OK(tsendmsg(&a, out, len, 7, 1, FI_REMOTE_CQ_DATA));
        OK(trecvmsg(&b, in, 10, 7, 2, 0));
        struct fi_cq_err_entry error = failure(&b, 2, FI_ETRUNC);
        TRUE(error.len == 10 && error.olen == len - 10 && error.tag == 7 && error.data == 77);
        TRUE(memcmp(in, out, 10) == 0 && in[10] == 0);
        TRUE(strstr(fi_cq_strerror(b.cq, error.prov_errno, error.err_data, NULL, 0), "was cut"));
        success(&a, 1, TSEND);
    }
}

CASE(an_error_that_has_no_text_leaves_the_callers_room_for_it_alone) {
    pair((struct wish){0});
    char room[] = "untouched";
    struct fi_cq_err_entry error = {.err_data = room, .err_data_size = sizeof room};
    OK(trecvmsg(&b, NULL, 0, 1, 1, FI_PEEK));
    EQ(fi_cq_readerr(b.cq, &error, 0), 1);
    TRUE(error.err == FI_ENOMSG && error.err_data_size == 0 && strcmp(room, "untouched") == 0);
}

CASE(messages_can_be_peeked_at_claimed_and_discarded) {
    pair((struct wish){0});
    for (size_t len = 10; len <= LONG; len *= 100000) {
        struct fi_context first, second;
        uintptr_t one = (uintptr_t)&first, two = (uintptr_t)&second;
        unsigned char *in = malloc(len + 3);
        OK(trecvmsg(&b, NULL, 0, 1, 9, FI_PEEK));
        failure(&b, 9, FI_ENOMSG);
        for (int n = 0; n < 4; n++) OK(tsendmsg(&a, noise(len + n), len + n, 1, 8, 0));
        settle(&a, &b);

        uint64_t ways[] = {0, FI_CLAIM, FI_CLAIM, FI_DISCARD};
        uintptr_t contexts[] = {9, one, two, 9};
        for (int n = 0; n < 4; n++) {
            OK(trecvmsg(&b, NULL, 0, 1, contexts[n], FI_PEEK | ways[n]));
            EQ(success(&b, contexts[n], TRECV).len, len + (n ? n - 1 : 0));
        }
        OK(trecvmsg(&b, in, len + 3, 1, 9, 0));
        TRUE(success(&b, 9, TRECV).len == len + 3 && is_noise(in, len + 3));
        OK(trecvmsg(&b, in, len + 3, 0, two, FI_CLAIM));
        TRUE(success(&b, two, TRECV).len == len + 1 && is_noise(in, len + 1));
        OK(trecvmsg(&b, NULL, 0, 0, one, FI_CLAIM | FI_DISCARD));
        success(&b, one, TRECV);
        for (int n = 0; n < 4; n++) success(&a, 8, TSEND);
    }
}

CASE(only_what_has_not_matched_is_cancelled) {
    pair((struct wish){0});
    for (int n = 1; n <= 2; n++) OK(trecvmsg(&b, NULL, 0, 0, n, 0));
    OK(fi_cancel(&b.ep->fid, CONTEXT(1)));
    failure(&b, 1, FI_ECANCELED);
    OK(tsendmsg(&a, "", 0, 0, 3, FI_DELIVERY_COMPLETE));
    success(&a, 3, TSEND);
    OK(fi_cancel(&b.ep->fid, CONTEXT(2)));
    success(&b, 2, TRECV);

    OK(tsendmsg(&a, noise(LONG), LONG, 5, 4, 0));
    OK(fi_cancel(&a.ep->fid, CONTEXT(4)));
    failure(&a, 4, FI_ECANCELED);
    OK(trecvmsg(&b, NULL, 0, 5, 5, FI_PEEK));
    failure(&b, 5, FI_ENOMSG);
}

static void post_shared(void *bytes, size_t len, uintptr_t context) {
    struct iovec list = {bytes, len};
    struct fi_msg message = {&list, NULL, 1, FI_ADDR_UNSPEC, CONTEXT(context), 0};
    OK(fi_recvmsg(b.ep, &message, FI_MULTI_RECV));
}

static void take(size_t len, uintptr_t context, char *place) {
    OK(fi_send(a.ep, noise(len), len, NULL, a.peer, NULL));
    struct fi_cq_tagged_entry entry = success(&b, context, RECV);
    TRUE(entry.buf == place && entry.len == len && is_noise(place, len));
}

CASE(a_multi_receive_buffer_takes_messages_until_little_is_left) {
    pair((struct wish){0});
    size_t least = 20, found, room = sizeof found;
    OK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof least));
    OK(fi_getopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &found, &room));
    EQ(found, least);
    char *first = malloc(LONG + 100), plain[60], second[100], third[100];
    post_shared(first, LONG + 100, 1);
    OK(fi_recv(b.ep, plain, sizeof plain, NULL, FI_ADDR_UNSPEC, CONTEXT(2)));
    post_shared(second, 100, 3), post_shared(third, 100, 4), post_shared(first, 100, 5);

    take(3, 1, first), take(LONG, 1, first + 3), take(77, 1, first + LONG + 3);
    take(1, 1, first + LONG + 80), success(&b, 1, FI_MULTI_RECV);
    OK(fi_inject(a.ep, noise(50), 50, a.peer));
    TRUE(success(&b, 2, RECV).len == 50 && is_noise(plain, 50));

    /* What does not fit goes to the next buffer, and is cut only if that is too short as a whole. */
    take(60, 3, second);
    OK(fi_inject(a.ep, noise(150), 150, a.peer));
    success(&b, 3, FI_MULTI_RECV);
    EQ(failure(&b, 4, FI_ETRUNC).olen, 50);
    success(&b, 4, FI_MULTI_RECV);
    OK(fi_cancel(&b.ep->fid, CONTEXT(5)));
    EQ(failure(&b, 5, FI_ECANCELED).flags, FI_MULTI_RECV);
}

enum { THREADS = 4, EACH = 2000 };
static uint64_t inboxes[THREADS * EACH];
static _Atomic int arrived;

static void *exchange(void *index) {
    struct fi_cq_tagged_entry entries[8];
    for (uint64_t n = (uintptr_t)index * EACH, end = n + EACH; n < end; n++) {
        OK(fi_trecv(b.ep, &inboxes[n], 8, NULL, b.peer, n, 0, NULL));
        OK(fi_tinject(a.ep, &n, 8, a.peer, n));
    }
    while (arrived < THREADS * EACH) {
        fi_cq_read(a.cq, NULL, 0);
        ssize_t read = fi_cq_sread(b.cq, entries, 8, NULL, 1);
        TRUE(read > 0 || read == -FI_EAGAIN);
        arrived += read > 0 ? read : 0;
    }
    return NULL;
}

CASE(many_threads_share_a_thread_safe_endpoint) {
    pair((struct wish){.threading = FI_THREAD_SAFE});
    pthread_t threads[THREADS];
    for (int n = 0; n < THREADS; n++) OK(pthread_create(&threads[n], NULL, exchange, CONTEXT(n)));
    for (int n = 0; n < THREADS; n++) OK(pthread_join(threads[n], NULL));
    EQ(arrived, THREADS * EACH);
    for (int n = 0; n < THREADS * EACH; n++) EQ(inboxes[n], n);
}

static void *insert_addresses(void *unused) {
    for (int n = 1; n <= EACH; n++, arrived++) EQ(fi_av_insert(a.av, b.name, 1, NULL, 0, NULL), 1);
    return unused;
}

CASE(control_calls_need_no_serialising_in_any_threading_model) {
    pair((struct wish){.threading = FI_THREAD_DOMAIN});
    pthread_t thread;
    OK(pthread_create(&thread, NULL, insert_addresses, NULL));
    do a.peer = arrived, settle(&a, &b), settle(&b, &a);
    while (a.peer < EACH);
    OK(pthread_join(thread, NULL));
}

static _Thread_local int allocations;
void *__libc_malloc(size_t), *__libc_realloc(void *, size_t);
void *malloc(size_t len) { return allocations++, __libc_malloc(len); }
void *realloc(void *old, size_t len) { return allocations++, __libc_realloc(old, len); }

CASE(steady_traffic_allocates_nothing) {
    pair((struct wish){0});
    static char out[8000], in[8000];
    int fewest = -1;
    /* The first rounds connect, and grow the queues and pools. */
    for (int round = 0; round < 50 && fewest != 0; round++, fewest = allocations) {
        allocations = 0;
        for (int n = 0; n < 64; n++) OK(trecvmsg(&b, in, sizeof in, n, n + 1, 0));
        for (int n = 63; n >= 32; n--) OK(fi_tinject(a.ep, out, 8, a.peer, n));
        for (int n = 31; n >= 0; n--) OK(tsendmsg(&a, out, sizeof out, n, 1, 0));
        for (int n = 0; n < 32; n++) success(&a, 1, TSEND);
        for (int n = 63; n >= 0; n--) success(&b, n + 1, TRECV);
        TRUE(round > 0 || allocations > 0);
    }
    EQ(fewest, 0);
}
