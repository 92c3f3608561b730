/* Discovery, and the life of each kind of object. */
#include "rig.h"

#include <pthread.h>
#include <rdma/fi_collective.h>
#include <sys/resource.h>

#define REFUSED(field, value)                                                                      \
    do {                                                                                           \
        struct fi_info *wanted = hints(), *other;                                                  \
        wanted->field = value;                                                                     \
        EQ(fi_getinfo(API, NULL, NULL, 0, wanted, &other), -FI_ENODATA);                           \
    } while (0)

CASE(only_what_is_asked_for_and_implemented_is_offered) {
    struct fi_info *wanted = hints(), *found;
    wanted->caps = FI_TAGGED | FI_SEND;
    wanted->domain_attr->mr_mode = 0;
    OK(fi_getinfo(API, NULL, NULL, 0, wanted, &found));
    EQ(found->caps, FI_TAGGED | FI_SEND | FI_LOCAL_COMM | FI_REMOTE_COMM);
    EQ(found->mode | found->domain_attr->mr_mode, 0);
    EQ(found->ep_attr->type, FI_EP_RDM);
    EQ(found->domain_attr->threading, FI_THREAD_SAFE);
    EQ(found->domain_attr->data_progress, FI_PROGRESS_MANUAL);
    TRUE(!found->next);

    OK(fi_getinfo(API, NULL, NULL, 0, NULL, &found));
    TRUE(strcmp(found->fabric_attr->prov_name, "byway") == 0 && !found->next);
    EQ(found->caps, FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV | FI_READ |
                        FI_WRITE | REMOTE | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_LOCAL_COMM |
                        FI_REMOTE_COMM);
    TRUE(found->src_addr && found->src_addrlen == NAME_LEN);
    /* A result serves as hints. */
    OK(fi_getinfo(API, NULL, NULL, 0, found, &found));

    uint64_t lacking[] = {FI_HMEM, FI_SOURCE, FI_FENCE, FI_TRIGGER, FI_RMA_EVENT, FI_COLLECTIVE};
    for (int i = 0; i < 6; i++) REFUSED(caps, FI_MSG | lacking[i]);
    REFUSED(ep_attr->type, FI_EP_MSG);
    REFUSED(addr_format, FI_SOCKADDR_IN);
    REFUSED(tx_attr->msg_order, FI_ORDER_RMA_WAW);
    REFUSED(tx_attr->op_flags, FI_COMMIT_COMPLETE);
    REFUSED(tx_attr->inject_size, found->tx_attr->inject_size + 1);
    REFUSED(rx_attr->iov_limit, 2);
    REFUSED(domain_attr->data_progress, FI_PROGRESS_AUTO);
    REFUSED(domain_attr->name, "other");
    EQ(fi_getinfo(API, "127.0.0.1", "1", 0, hints(), &found), -FI_ENODATA);
}

CASE(directed_receives_and_a_tag_format_are_given_as_asked) {
    struct fi_info *wanted = hints(), *found;
    wanted->caps = FI_SEND | FI_RECV;
    wanted->ep_attr->mem_tag_format = 0x30ff;
    OK(fi_getinfo(API, NULL, NULL, 1ULL << 35, wanted, &found));
    EQ(found->caps & (FI_TAGGED | FI_DIRECTED_RECV), FI_TAGGED);
    EQ(found->ep_attr->mem_tag_format, 0x30ff);
}

CASE(one_sided_access_is_a_default_only_if_the_registration_mode_allows_it) {
    struct fi_info *wanted = hints(), *found;
    wanted->domain_attr->mr_mode = 0;
    OK(fi_getinfo(API, NULL, NULL, 0, wanted, &found));
    EQ(found->caps, FI_MSG | FI_TAGGED | FI_SEND | FI_RECV | FI_DIRECTED_RECV | FI_MULTI_RECV |
                        FI_LOCAL_COMM | FI_REMOTE_COMM);
    EQ(found->domain_attr->mr_mode, 0);
    uint64_t asked[] = {FI_RMA, FI_MSG | FI_ATOMIC, FI_REMOTE_WRITE};
    for (int i = 0; i < 3; i++) {
        wanted->caps = asked[i];
        EQ(fi_getinfo(API, NULL, NULL, 0, wanted, &found), -FI_ENODATA);
    }
}

CASE(objects_are_used_and_closed_in_order) {
    a = open_unbound((struct wish){.caps = FI_TAGGED});
    b = open_side((struct wish){0});
    EQ(fi_av_insert(a.av, b.name, 1, &a.peer, 0, NULL), 1);
    EQ(fi_tinject(a.ep, "", 0, a.peer, 0), -FI_EOPBADSTATE);
    EQ(fi_enable(a.ep), -FI_ENOAV);
    EQ(fi_ep_bind(a.ep, &b.av->fid, 0), -FI_EDOMAIN);
    OK(fi_ep_bind(a.ep, &a.av->fid, 0));
    EQ(fi_enable(a.ep), -FI_ENOCQ);
    EQ(fi_ep_bind(a.ep, &a.cq->fid, 0), -FI_EBADFLAGS);
    OK(fi_ep_bind(a.ep, &a.cq->fid, FI_TRANSMIT));
    EQ(fi_ep_bind(a.ep, &a.cq->fid, FI_TRANSMIT), -FI_EINVAL);
    EQ(fi_ep_bind(a.ep, &a.counter->fid, FI_REMOTE_WRITE), -FI_EBADFLAGS);
    OK(fi_ep_bind(a.ep, &a.counter->fid, FI_SEND));
    OK(fi_enable(a.ep));
    EQ(fi_ep_bind(a.ep, &a.cq->fid, FI_RECV), -FI_EOPBADSTATE);

    EQ(trecvmsg(&a, NULL, 0, 0, 1, 0), -FI_ENOCQ);
    EQ(fi_inject(a.ep, "", 0, a.peer), -FI_EOPNOTSUPP);
    /* The address was there before the endpoint was bound. */
    OK(tsendmsg(&a, "", 0, 0, 1, FI_DELIVERY_COMPLETE));
    success(&a, 1, TSEND);

    struct fid *used[] = {&a.counter->fid, &a.cq->fid, &a.av->fid, &a.domain->fid, &a.fabric->fid};
    for (int i = 0; i < 5; i++) EQ(fi_close(used[i]), -FI_EBUSY);
}

CASE(what_is_not_implemented_says_so) {
    pair((struct wish){0});
    EQ(fi_passive_ep(a.fabric, a.info, &(struct fid_pep *){0}, NULL), -FI_ENOSYS);
    EQ(fi_scalable_ep(a.domain, a.info, &(struct fid_ep *){0}, NULL), -FI_ENOSYS);
    EQ(fi_stx_context(a.domain, NULL, &(struct fid_stx *){0}, NULL), -FI_ENOSYS);
    EQ(fi_connect(a.ep, b.name, NULL, 0), -FI_ENOSYS);
    EQ(fi_barrier(a.ep, 0, NULL), -FI_ENOSYS);
    EQ(fi_av_insertsvc(a.av, "127.0.0.1", "1", NULL, 0, NULL), -FI_ENOSYS);
    struct fi_cq_attr by_descriptor = {.wait_obj = FI_WAIT_FD};
    EQ(fi_cq_open(a.domain, &by_descriptor, &(struct fid_cq *){0}, NULL), -FI_ENOSYS);
    EQ(fi_setopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, "", 8), -FI_ENOPROTOOPT);
    EQ(tsendmsg(&a, "", 0, 0, 1, FI_FENCE), -FI_EBADFLAGS);
    EQ(trecvmsg(&a, NULL, 0, 0, 1, FI_MULTI_RECV), -FI_EBADFLAGS);
    EQ(trecvmsg(&a, NULL, 0, 0, 1, FI_DISCARD), -FI_EBADFLAGS);
}

CASE(a_bad_call_fails_at_once_and_leaves_no_entry) {
    pair((struct wish){0});
    struct iovec two[] = {{"a", 1}, {"b", 1}};
    EQ(fi_tsend(a.ep, "", 0, NULL, 5, 0, NULL), -FI_EINVAL);
    EQ(fi_tsend(a.ep, "", 0, NULL, FI_ADDR_UNSPEC, 0, NULL), -FI_EINVAL);
    EQ(fi_trecv(a.ep, NULL, 0, NULL, 5, 0, 0, NULL), -FI_EINVAL);
    EQ(fi_tsend(a.ep, NULL, 8, NULL, a.peer, 0, NULL), -FI_EINVAL);
    EQ(fi_tsendv(a.ep, two, NULL, 2, a.peer, 0, NULL), -FI_EINVAL);
    EQ(fi_tsendmsg(a.ep, NULL, 0), -FI_EINVAL);
    EQ(fi_tsend(a.ep, "", a.info->ep_attr->max_msg_size + 1, NULL, a.peer, 0, NULL), -FI_EMSGSIZE);
    EQ(fi_tinject(a.ep, noise(LONG), a.info->tx_attr->inject_size + 1, a.peer, 0), -FI_EMSGSIZE);
    EQ(trecvmsg(&a, NULL, 0, 0, 1, FI_CLAIM), -FI_EINVAL);
    size_t room = 8;
    EQ(fi_getname(&a.ep->fid, (char[8]){0}, &room), -FI_ETOOSMALL);
    EQ(room, NAME_LEN);
    silence(&a);
    settle(&a, &b);
}

CASE(both_kinds_of_address_vector_map_names_to_peers) {
    for (enum fi_av_type type = FI_AV_MAP; type <= FI_AV_TABLE; type++) {
        pair((struct wish){.av_type = type});
        char names[3][NAME_LEN] = {0}, found[NAME_LEN], text[200];
        memcpy(names[0], a.name, NAME_LEN), memcpy(names[2], b.name, NAME_LEN);
        fi_addr_t at[3];
        int errors[3];
        EQ(fi_av_insert(a.av, names, 3, at, FI_SYNC_ERR, errors), 2);
        TRUE(at[0] == 1 && at[1] == FI_ADDR_NOTAVAIL && at[2] == 2);
        TRUE(errors[0] == 0 && errors[1] == FI_EINVAL && errors[2] == 0);
        OK(fi_av_lookup(a.av, at[2], found, &(size_t){NAME_LEN}));
        OK(memcmp(found, b.name, NAME_LEN));
        TRUE(strstr(fi_av_straddr(a.av, found, text, &(size_t){sizeof text}), "incarnation"));

        OK(fi_av_remove(a.av, &a.peer, 1, 0));
        EQ(fi_av_remove(a.av, &a.peer, 1, 0), -FI_EINVAL);
        EQ(fi_tinject(a.ep, "", 0, a.peer, 0), -FI_EINVAL);
        a.peer = at[2];
        settle(&a, &b);
        /* The lowest free index is taken, here for the endpoint's own name. */
        EQ(fi_av_insert(a.av, a.name, 1, &a.peer, 0, NULL), 1);
        EQ(a.peer, 0);
        settle(&a, &a);
    }
}

CASE(each_format_of_entry_fills_only_its_own_size) {
    size_t words[] = {[FI_CQ_FORMAT_CONTEXT] = 1, 3, 5, 6};
    for (enum fi_cq_format format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
        pair((struct wish){.format = format});
        OK(fi_tinject(a.ep, "", 0, a.peer, 0));
        OK(trecvmsg(&b, NULL, 0, 0, 1, 0));
        EQ(fi_cq_sread(b.cq, (uint64_t[6]){0}, 1, NULL, 20000), 1);
        for (int n = 1; n <= 2; n++) OK(tsendmsg(&a, "", 0, 0, n, 0));
        uint64_t found[13], *next = found;
        memset(found, 0xff, sizeof found);
        for (ssize_t read, left = 2; left > 0; left -= read, next += read * words[format])
            TRUE((read = fi_cq_sread(a.cq, next, left, NULL, 20000)) > 0);
        TRUE(found[0] == 1 && found[words[format]] == 2 && *next == ~0ull);
    }
}

CASE(waits_end_at_their_time_or_a_signal) {
    pair((struct wish){0});
    struct fi_cq_err_entry entry = {0};
    EQ(fi_cq_readerr(a.cq, &entry, 0), -FI_EAGAIN);
    OK(fi_cq_signal(a.cq));
    EQ(fi_cq_sread(a.cq, &entry, 1, NULL, -1), -FI_EAGAIN);
    EQ(fi_cntr_wait(a.counter, 1, 5), -FI_ETIMEDOUT);
    OK(fi_cntr_set(a.counter, 4));
    OK(fi_cntr_add(a.counter, 2));
    OK(fi_cntr_wait(a.counter, 6, -1));
    OK(fi_cntr_adderr(a.counter, 1));
    EQ(fi_cntr_wait(a.counter, 7, -1), -FI_EAVAIL);
    EQ(fi_cntr_readerr(a.counter), 1);

    struct fid_eq *events;
    OK(fi_eq_open(a.fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &events, NULL));
    OK(fi_domain_bind(a.domain, &events->fid, 0));
    EQ(fi_eq_sread(events, &(uint32_t){0}, &entry, sizeof entry, 5, 0), -FI_EAGAIN);
    OK(fi_close(&events->fid));
}

static _Atomic int waiting;

static void *wait_on_counter(void *unused) {
    waiting++;
    EQ(fi_cntr_wait(a.counter, 1, 20000), -FI_EAVAIL);
    return unused;
}

static void *wait_on_queue(void *unused) {
    waiting++;
    EQ(fi_cq_sread(a.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), -FI_EAGAIN);
    return unused;
}

CASE(an_error_or_a_signal_ends_every_threads_wait) {
    pair((struct wish){.threading = FI_THREAD_SAFE});
    pthread_t threads[4];
    for (int n = 0; n < 4; n++)
        OK(pthread_create(&threads[n], NULL, n % 2 ? wait_on_counter : wait_on_queue, NULL));
    while (waiting < 4) usleep(1000);
    /* Nothing shows that a thread is inside its call. */
    usleep(500000);
    OK(fi_cntr_adderr(a.counter, 1));
    EQ(fi_cntr_readerr(a.counter), 1);
    OK(fi_cntr_seterr(a.counter, 0));
    OK(fi_cq_signal(a.cq));
    for (int n = 0; n < 4; n++) OK(pthread_join(threads[n], NULL));
    EQ(fi_cntr_wait(a.counter, 1, 5), -FI_ETIMEDOUT);
}

static void *act_after_a_while(void *action) {
    usleep(400000);
    if (action == CONTEXT(0)) OK(fi_cq_signal(a.cq));
    if (action == CONTEXT(1)) OK(fi_cntr_add(a.counter, 1));
    if (action == CONTEXT(2)) OK(fi_tinject(b.ep, "", 0, b.peer, 0));
    if (action == CONTEXT(3)) OK(tsendmsg(&a, "", 0, 0, 2, 0));
    return NULL;
}

CASE(a_wait_sleeps_until_a_signal_a_count_a_message_or_another_threads_send) {
    pair((struct wish){.threading = FI_THREAD_SAFE});
    settle(&a, &b);
    OK(trecvmsg(&a, NULL, 0, 0, 1, 0));
    for (int action = 0; action < 4; action++) {
        pthread_t thread;
        struct rusage before, after;
        struct fi_cq_tagged_entry entry;
        OK(pthread_create(&thread, NULL, act_after_a_while, CONTEXT(action)));
        OK(getrusage(RUSAGE_THREAD, &before));
        if (action == 1) OK(fi_cntr_wait(a.counter, 1, -1));
        else EQ(fi_cq_sread(a.cq, &entry, 1, NULL, -1), action == 0 ? -FI_EAGAIN : 1);
        OK(getrusage(RUSAGE_THREAD, &after));
        /* It has slept, and not in short naps. */
        TRUE(after.ru_nvcsw > before.ru_nvcsw && after.ru_nvcsw < before.ru_nvcsw + 50);
        OK(pthread_join(thread, NULL));
    }
}

CASE(a_wait_is_woken_by_any_endpoint_of_its_queue) {
    pair((struct wish){0});
    struct fid_ep *second;
    char name[NAME_LEN];
    OK(fi_endpoint(a.domain, a.info, &second, NULL));
    OK(fi_ep_bind(second, &a.av->fid, 0) | fi_ep_bind(second, &a.cq->fid, FI_RECV));
    OK(fi_enable(second) | fi_getname(&second->fid, name, &(size_t){NAME_LEN}));
    for (int n = 0; n < 2; n++) {
        pthread_t thread;
        EQ(fi_av_insert(b.av, n ? name : a.name, 1, &b.peer, 0, NULL), 1);
        OK(fi_trecv(n ? second : a.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, CONTEXT(1)));
        OK(pthread_create(&thread, NULL, act_after_a_while, CONTEXT(2)));
        EQ(fi_cq_sread(a.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), 1);
        OK(pthread_join(thread, NULL));
    }
    OK(fi_close(&second->fid));
}

CASE(a_bad_setting_is_an_error) {
    struct fi_info *info;
    struct fid_fabric *fabric;
    setenv("BYWAY_BLT", "sm", 1);
    OK(fi_getinfo(API, NULL, NULL, 0, hints(), &info));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    EQ(fi_domain(fabric, info, &(struct fid_domain *){0}, NULL), -FI_EINVAL);
}
