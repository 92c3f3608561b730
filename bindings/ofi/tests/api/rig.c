#include "rig.h"

#include <dlfcn.h>
#include <signal.h>

struct side a, b;

void check(long found, long expected, const char *what, const char *file, int line) {
    if (found == expected) return;
    fprintf(stderr, "%s:%d: %s is %ld (%#lx), not %ld\n", file, line, what, found, found, expected);
    _exit(1);
}

struct fi_info *hints(void) {
    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("byway");
    hints->domain_attr->mr_mode = FI_MR_ALLOCATED;
    return hints;
}

struct side open_unbound(struct wish wish) {
    struct side it = {0};
    struct fi_info *wanted = hints();
    wanted->caps = wish.caps;
    wanted->tx_attr->op_flags = wish.tx_flags;
    wanted->domain_attr->threading = wish.threading ? wish.threading : FI_THREAD_DOMAIN;
    OK(fi_getinfo(API, NULL, NULL, 0, wanted, &it.info));
    fi_freeinfo(wanted);
    OK(fi_fabric(it.info->fabric_attr, &it.fabric, NULL));
    OK(fi_domain(it.fabric, it.info, &it.domain, NULL));
    OK(fi_av_open(it.domain, &(struct fi_av_attr){.type = wish.av_type}, &it.av, NULL));
    struct fi_cq_attr queue = {.format = wish.format ? wish.format : FI_CQ_FORMAT_TAGGED};
    queue.wait_obj = FI_WAIT_UNSPEC;
    OK(fi_cq_open(it.domain, &queue, &it.cq, NULL));
    struct fi_cntr_attr counter = {.wait_obj = FI_WAIT_UNSPEC};
    OK(fi_cntr_open(it.domain, &counter, &it.counter, NULL));
    OK(fi_endpoint(it.domain, it.info, &it.ep, NULL));
    OK(fi_getname(&it.ep->fid, it.name, &(size_t){NAME_LEN}));
    return it;
}

struct side open_side(struct wish wish) {
    struct side it = open_unbound(wish);
    OK(fi_ep_bind(it.ep, &it.av->fid, 0));
    OK(fi_ep_bind(it.ep, &it.cq->fid, FI_TRANSMIT | FI_RECV | wish.bind_flags));
    if (wish.counted) OK(fi_ep_bind(it.ep, &it.counter->fid, wish.counted));
    OK(fi_enable(it.ep));
    return it;
}

void close_side(struct side *it) {
    if (!it->info) return;
    struct fid *order[] = {&it->ep->fid, &it->counter->fid, &it->cq->fid,
                           &it->av->fid, &it->domain->fid,  &it->fabric->fid};
    for (size_t i = 0; i < sizeof order / sizeof *order; i++) OK(fi_close(order[i]));
    fi_freeinfo(it->info);
    it->info = NULL;
}

void pair(struct wish wish) {
    close_side(&a), close_side(&b);
    a = open_side(wish), b = open_side(wish);
    EQ(fi_av_insert(a.av, b.name, 1, &a.peer, 0, NULL), 1);
    EQ(fi_av_insert(b.av, a.name, 1, &b.peer, 0, NULL), 1);
}

unsigned char *noise(size_t len) {
    unsigned char *bytes = malloc(len + 1);
    for (size_t i = 0; i < len; i++) bytes[i] = (i + len) * 2654435761u >> 13;
    return bytes;
}

bool is_noise(const void *bytes, size_t len) {
    unsigned char *expected = noise(len);
    bool is_same = memcmp(bytes, expected, len) == 0;
    free(expected);
    return is_same;
}

struct fi_cq_tagged_entry success(struct side *it, uintptr_t context, uint64_t flags) {
    struct fi_cq_tagged_entry entry;
    struct fi_cq_err_entry error = {0};
    ssize_t read = fi_cq_sread(it->cq, &entry, 1, NULL, 20000);
    if (read == -FI_EAVAIL && fi_cq_readerr(it->cq, &error, 0) == 1)
        fprintf(stderr, "%p failed: %d, %s\n", error.op_context, error.err, (char *)error.err_data);
    EQ(read, 1);
    EQ(entry.op_context, context);
    EQ(entry.flags, flags);
    return entry;
}

struct fi_cq_err_entry failure(struct side *it, uintptr_t context, int number) {
    struct fi_cq_err_entry error = {0};
    EQ(fi_cq_sread(it->cq, &error, 1, NULL, 20000), -FI_EAVAIL);
    EQ(fi_cq_readerr(it->cq, &error, 0), 1);
    EQ(error.op_context, context);
    EQ(error.err, number);
    return error;
}

void silence(struct side *it) {
    struct fi_cq_tagged_entry entry;
    EQ(fi_cq_sread(it->cq, &entry, 1, NULL, 30), -FI_EAGAIN);
}

void settle(struct side *from, struct side *to) {
    OK(fi_tinject(from->ep, NULL, 0, from->peer, ~0ull));
    OK(trecvmsg(to, NULL, 0, ~0ull, 999, FI_COMPLETION));
    success(to, 999, TRECV);
}

struct fid_mr *expose(struct side *it, void *bytes, size_t len, uint64_t access, uint64_t key) {
    struct fid_mr *region;
    OK(fi_mr_reg(it->domain, bytes, len, access, 0, key, 0, &region, NULL));
    EQ(fi_mr_key(region), key);
    return region;
}

ssize_t tsendmsg(struct side *it, const void *bytes, size_t len, uint64_t tag, uintptr_t context,
                 uint64_t flags) {
    struct iovec list = {(void *)bytes, len};
    struct fi_msg_tagged message = {&list, NULL, 1, it->peer, tag, 0, CONTEXT(context), 77};
    return fi_tsendmsg(it->ep, &message, flags);
}

ssize_t trecvmsg(struct side *it, void *bytes, size_t len, uint64_t tag, uintptr_t context,
                 uint64_t flags) {
    struct iovec list = {bytes, len};
    struct fi_msg_tagged message = {&list, NULL, 1, it->peer, tag, 0, CONTEXT(context), 0};
    return fi_trecvmsg(it->ep, &message, flags);
}

int main(int count, char **arguments) {
    char symbol[200];
    /* A library that libfabric links catches these, and writes a dump in the working folder. */
    int fatal[] = {SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGINT, SIGTERM};
    for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++) signal(fatal[i], SIG_DFL);
    EQ(count, 2);
    snprintf(symbol, sizeof symbol, "case_%s", arguments[1]);
    void (*run)(void) = dlsym(RTLD_DEFAULT, symbol);
    TRUE(run);
    run();
    close_side(&a), close_side(&b);
}
