/* A libibverbs with one device, `null0`, which does the least that gets a message to another queue
 * pair of the same process. A request is carried out as it is posted, and no key is checked. Only
 * sends move bytes; reads and writes just complete.
 *
 * The three calls of the data path are named `null_*`, so that a profile can leave them out. */

#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* The header wraps these in macros. */
#undef ibv_query_port
#undef ibv_reg_mr

enum { DEPTH = 8192, QUEUE_PAIRS = 256 };

struct cq {
    struct ibv_cq base;
    int is_armed;
    unsigned head, tail;
    struct ibv_wc ring[DEPTH];
};

struct srq {
    struct ibv_srq base;
    unsigned head, tail;
    struct receive { uint64_t id, address; } ring[DEPTH];
};

struct qp {
    struct ibv_qp base;
    uint32_t peer;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* By number. None is reused or freed. */
static struct qp qps[QUEUE_PAIRS];
static uint32_t last_qp;

#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))

static void complete(struct ibv_cq *base, struct ibv_wc completion) {
    struct cq *cq = (struct cq *)base;
    cq->ring[cq->tail++ % DEPTH] = completion;
    if (cq->is_armed) eventfd_write(base->channel->fd, 1);
    cq->is_armed = 0;
}

static int carry_out(struct qp *qp, const struct ibv_send_wr *request) {
    struct ibv_sge data = request->num_sge ? *request->sg_list : (struct ibv_sge){0};
    struct ibv_qp *peer = &qps[qp->peer].base;
    struct srq *srq = (struct srq *)peer->srq;
    enum ibv_wc_opcode opcode = IBV_WC_SEND;
    if (request->opcode == IBV_WR_RDMA_READ || request->opcode == IBV_WR_RDMA_WRITE) {
        opcode = request->opcode == IBV_WR_RDMA_READ ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE;
    } else if (request->opcode != IBV_WR_SEND_WITH_IMM || (srq && srq->head == srq->tail)) {
        return EINVAL;
    } else if (srq) {
        struct receive receive = srq->ring[srq->head++ % DEPTH];
        if (data.length) memcpy((void *)receive.address, (void *)data.addr, data.length);
        complete(peer->recv_cq, (struct ibv_wc){
            .wr_id = receive.id, .opcode = IBV_WC_RECV, .byte_len = data.length,
            .imm_data = request->imm_data, .qp_num = peer->qp_num, .wc_flags = IBV_WC_WITH_IMM});
    }
    if (request->send_flags & IBV_SEND_SIGNALED) {
        complete(qp->base.send_cq, (struct ibv_wc){
            .wr_id = request->wr_id, .qp_num = qp->base.qp_num, .opcode = opcode});
    }
    return 0;
}

static int null_post_send(struct ibv_qp *qp, struct ibv_send_wr *next, struct ibv_send_wr **bad) {
    int status = 0;
    pthread_mutex_lock(&lock);
    while (next && !(status = carry_out((struct qp *)qp, next))) next = next->next;
    pthread_mutex_unlock(&lock);
    *bad = next;
    return status;
}

static int null_post_srq_recv(struct ibv_srq *base, struct ibv_recv_wr *next, struct ibv_recv_wr **bad) {
    struct srq *srq = (struct srq *)base;
    pthread_mutex_lock(&lock);
    for (; next; next = next->next)
        srq->ring[srq->tail++ % DEPTH] = (struct receive){next->wr_id, next->sg_list->addr};
    pthread_mutex_unlock(&lock);
    return 0;
}

static int null_poll_cq(struct ibv_cq *base, int room, struct ibv_wc *batch) {
    struct cq *cq = (struct cq *)base;
    int count = 0;
    pthread_mutex_lock(&lock);
    while (count < room && cq->head != cq->tail) batch[count++] = cq->ring[cq->head++ % DEPTH];
    pthread_mutex_unlock(&lock);
    return count;
}

static int arm(struct ibv_cq *cq, int solicited_only) {
    pthread_mutex_lock(&lock);
    ((struct cq *)cq)->is_armed = 1;
    pthread_mutex_unlock(&lock);
    return 0;
}

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device device = {.name = "null0", .transport_type = IBV_TRANSPORT_IB};
    static struct ibv_device *list[] = {&device, NULL};
    *count = 1;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    return NEW(struct ibv_context, .device = device, .async_fd = eventfd(0, EFD_CLOEXEC),
               .ops = {.post_send = null_post_send, .post_srq_recv = null_post_srq_recv,
                       .poll_cq = null_poll_cq, .req_notify_cq = arm});
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    *attr = (struct ibv_device_attr){
        .phys_port_cnt = 1, .max_mr_size = UINT64_MAX, .max_qp = QUEUE_PAIRS, .max_qp_wr = DEPTH,
        .max_sge = 1, .max_cqe = DEPTH, .max_srq = 1, .max_srq_wr = DEPTH, .max_srq_sge = 1,
        .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16};
#ifdef NDR
    /* A device without a vendor is taken for soft-RoCE, whose speed means nothing. */
    attr->vendor_id = 1;
#endif
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    struct ibv_port_attr *attr = (struct ibv_port_attr *)out;
    attr->state = IBV_PORT_ACTIVE;
    attr->link_layer = IBV_LINK_LAYER_INFINIBAND;
    attr->active_mtu = IBV_MTU_4096;
    attr->max_msg_sz = 1 << 30;
#ifdef NDR
    /* Four lanes of 100 Gb/s, for which Byway has longer queues and chains. */
    attr->active_width = 2;
    attr->active_speed = 128;
#endif
    attr->lid = attr->gid_tbl_len = attr->pkey_tbl_len = 1;
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size) {
    *entry = (struct ibv_gid_entry){.gid.raw = {0xfe, 0x80, [15] = 1}, .gid_type = IBV_GID_TYPE_IB};
    return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
    *key = 0xffff;
    return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    errno = EAGAIN;
    return -1;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    return NEW(struct ibv_pd, .context = context);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t len, int access) {
    return NEW(struct ibv_mr, .context = pd->context, .pd = pd, .addr = address, .length = len);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    return NEW(struct ibv_comp_channel, .context = context, .fd = eventfd(0, EFD_CLOEXEC));
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user) {
    return eventfd_read(channel->fd, &(eventfd_t){0});
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *user,
                             struct ibv_comp_channel *channel, int vector) {
    return NEW(struct cq, .base = {.context = context, .channel = channel});
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr) {
    return NEW(struct srq, .base = {.context = pd->context, .pd = pd});
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
    uint32_t number = __atomic_add_fetch(&last_qp, 1, __ATOMIC_RELAXED);
    if (number >= QUEUE_PAIRS) {
        errno = ENOMEM;
        return NULL;
    }
    qps[number].base = (struct ibv_qp){
        .context = pd->context, .pd = pd, .qp_num = number,
        .send_cq = attr->send_cq, .recv_cq = attr->recv_cq, .srq = attr->srq};
    return &qps[number].base;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    if (mask & IBV_QP_DEST_QPN) ((struct qp *)qp)->peer = attr->dest_qp_num % QUEUE_PAIRS;
    return 0;
}

/* What is sent to it from here on is dropped. */
int ibv_destroy_qp(struct ibv_qp *qp) {
    pthread_mutex_lock(&lock);
    qp->srq = NULL;
    pthread_mutex_unlock(&lock);
    return 0;
}

static int release(void *object) {
    free(object);
    return 0;
}

int ibv_destroy_srq(struct ibv_srq *srq) { return release(srq); }
int ibv_destroy_cq(struct ibv_cq *cq) { return release(cq); }
int ibv_dereg_mr(struct ibv_mr *mr) { return release(mr); }
int ibv_dealloc_pd(struct ibv_pd *pd) { return release(pd); }

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    close(channel->fd);
    return release(channel);
}

int ibv_close_device(struct ibv_context *context) {
    close(context->async_fd);
    return release(context);
}
