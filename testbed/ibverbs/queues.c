/* Making, connecting and destroying queue pairs and shared receive queues. */
#include "standin.h"

#include <fcntl.h>
#include <stdio.h>

/* Numbers 0 and 1 are the management queue pairs'. */
enum { FIRST_QP = 2 };

static struct queue make_queue(uint32_t depth, uint32_t max_sge, uint32_t max_inline) {
    size_t stride = sizeof(struct request) + MAX(max_sge, 1) * sizeof(struct ibv_sge);
    stride += roundup(max_inline, 8);
    return (struct queue){allocate(depth * stride), stride, .depth = depth, .max_sge = max_sge};
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *verbs, struct ibv_srq_init_attr *init) {
    LOCKED;
    struct pd *pd = LIVE(pd, verbs);
    const struct profile *profile = PROFILE(pd);
    struct ibv_srq_attr *attr = &init->attr;
    if (!profile->size_srq) return refuse(EOPNOTSUPP);
    if (!attr->max_wr || attr->max_wr > (uint32_t)profile->device.max_srq_wr ||
        attr->max_sge > (uint32_t)profile->device.max_srq_sge)
        return refuse(EINVAL);
    struct life life = {.owner = getpid()};
    int error = pin(&life, 0, profile->size_srq(&attr->max_wr));
    if (error) return refuse(error);
    struct srq *srq = allocate(sizeof *srq);
    *srq = (struct srq){{.context = verbs->context, .srq_context = init->srq_context, .pd = verbs},
                        life, make_queue(attr->max_wr, attr->max_sge, 0)};
    pd->life.users++;
    return &srq->verbs;
}

int ibv_destroy_srq(struct ibv_srq *srq) {
    LOCKED;
    end_life(&LIVE(srq, srq)->life, __func__);
    LIVE(pd, srq->pd)->life.users--;
    return 0;
}

static void count_user(const struct ibv_qp *qp, int change) {
    LIVE(pd, qp->pd)->life.users += change;
    LIVE(cq, qp->send_cq)->life.users += change;
    LIVE(cq, qp->recv_cq)->life.users += change;
    if (qp->srq) LIVE(srq, qp->srq)->life.users += change;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    LOCKED;
    const struct profile *profile = PROFILE(LIVE(pd, pd));
    if (init->qp_type != IBV_QPT_RC || !profile->size_qp) return refuse(EOPNOTSUPP);
    struct ibv_qp_cap cap = init->cap;
    if (init->srq) cap.max_recv_wr = cap.max_recv_sge = 0;
    if (init->send_cq->context != pd->context || init->recv_cq->context != pd->context ||
        (init->srq && init->srq->context != pd->context) ||
        MAX(cap.max_send_wr, cap.max_recv_wr) > (uint32_t)profile->device.max_qp_wr ||
        MAX(cap.max_send_sge, cap.max_recv_sge) > (uint32_t)profile->device.max_sge)
        return refuse(EINVAL);
    size_t bytes = profile->size_qp(&cap);
    if (!bytes) return refuse(EINVAL);
    /* A number is used again as soon as it is free, which is the hardest case for a caller. */
    uint32_t number = FIRST_QP;
    while (number < MAX_QPS && fabric->qps[number]) number++;
    if (number >= (uint32_t)MIN(MAX_QPS, profile->device.max_qp)) return refuse(ENOMEM);
    struct life life = {.owner = getpid()};
    int error = pin(&life, 0, bytes);
    if (error) return refuse(error);

    struct qp *qp = allocate(sizeof *qp);
    *qp = (struct qp){
        .verbs = {.context = pd->context, .qp_context = init->qp_context, .pd = pd,
                  .send_cq = init->send_cq, .recv_cq = init->recv_cq, .srq = init->srq,
                  .qp_num = number, .qp_type = IBV_QPT_RC},
        .life = life,
        .attr.cap = cap,
        .signals_all = init->sq_sig_all,
        .sends = make_queue(cap.max_send_wr, cap.max_send_sge, cap.max_inline_data),
        .receives = make_queue(cap.max_recv_wr, cap.max_recv_sge, 0),
    };
    count_user(&qp->verbs, 1);
    init->cap = cap;
    fabric->qps[number] = qp;
    fabric->qp_end = MAX(fabric->qp_end, number + 1);
    return &qp->verbs;
}

/* Adds a line to the file from which a test learns what the card really carried. */
static void record_traffic(const struct qp *qp) {
    const struct traffic *it = &qp->traffic;
    int fd = open_file("traffic", O_WRONLY | O_CREAT | O_APPEND);
    dprintf(fd, "%s sends=%lu inlined=%lu writes=%lu reads=%lu atomics=%lu bytes=%lu "
            "rtr_timeouts=%u\n", qp->verbs.context->device->name, it->sends, it->inlined,
            it->writes, it->reads, it->atomics, it->bytes, qp->rtr_timeouts);
    close(fd);
}

int ibv_destroy_qp(struct ibv_qp *verbs) {
    LOCKED;
    struct qp *qp = LIVE(qp, verbs);
    end_life(&qp->life, __func__);
    fabric->qps[verbs->qp_num] = NULL;
    erase_completions(verbs->send_cq, qp);
    erase_completions(verbs->recv_cq, qp);
    LIVE(cq, verbs->recv_cq)->traps -= qp->is_trap;
    count_user(verbs, -1);
    record_traffic(qp);
    return 0;
}

static int enter_init(struct qp *qp, const struct ibv_qp_attr *attr) {
    if (attr->port_num != 1 || attr->pkey_index != 0) return EINVAL;
    qp->attr.qp_access_flags = attr->qp_access_flags;
    return 0;
}

static int enter_rtr(struct qp *qp, const struct ibv_qp_attr *attr) {
    const struct context *context = context_of(qp->verbs.context);
    const struct ibv_ah_attr *path = &attr->ah_attr;
    bool is_ethernet = context->profile.port.link_layer == IBV_LINK_LAYER_ETHERNET;
    struct ibv_gid_entry source;
    if (path->port_num != 1 || path->sl > 15 || (is_ethernet && !path->is_global) ||
        (path->is_global && !find_gid(context, path->grh.sgid_index, &source)) ||
        attr->path_mtu < IBV_MTU_256 || attr->path_mtu > IBV_MTU_4096 || attr->min_rnr_timer > 31 ||
        (attr->dest_qp_num | attr->rq_psn) >> 24 ||
        attr->max_dest_rd_atomic > context->profile.device.max_qp_rd_atom)
        return EINVAL;
    /* Another process stands for another host, whose address ARP may be slow to find. */
    const struct qp *peer = attr->dest_qp_num < MAX_QPS ? fabric->qps[attr->dest_qp_num] : NULL;
    bool is_far = peer && peer->life.owner != getpid();
    if (is_far && qp->rtr_timeouts < setting("STANDIN_RTR_TIMEOUTS")) {
        qp->rtr_timeouts++;
        return ETIMEDOUT;
    }
    qp->attr.ah_attr = *path;
    qp->attr.path_mtu = attr->path_mtu;
    qp->attr.dest_qp_num = attr->dest_qp_num;
    qp->attr.rq_psn = attr->rq_psn;
    qp->attr.max_dest_rd_atomic = attr->max_dest_rd_atomic;
    return 0;
}

static int enter_rts(struct qp *qp, const struct ibv_qp_attr *attr) {
    if (attr->sq_psn >> 24 || attr->retry_cnt > 7 || attr->rnr_retry > 7 || attr->timeout > 31 ||
        attr->max_rd_atomic > PROFILE(qp)->device.max_qp_init_rd_atom)
        return EINVAL;
    qp->attr.sq_psn = attr->sq_psn;
    qp->attr.max_rd_atomic = attr->max_rd_atomic;
    qp->attr.retry_cnt = attr->retry_cnt;
    qp->attr.rnr_retry = attr->rnr_retry;
    qp->attr.timeout = attr->timeout;
    return 0;
}

static int enter_error(struct qp *qp, const struct ibv_qp_attr *) {
    stop(qp, false);
    return 0;
}

/* The attributes that ibv_modify_qp(3) requires on the way to each state. The optional ones, and
 * the ways back, are not modelled. */
static const struct {
    int mask;
    int (*enter)(struct qp *, const struct ibv_qp_attr *);
} STEPS[IBV_QPS_ERR + 1] = {
    [IBV_QPS_INIT] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, enter_init},
    [IBV_QPS_RTR] = {IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, enter_rtr},
    [IBV_QPS_RTS] = {IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                         IBV_QP_TIMEOUT, enter_rts},
    [IBV_QPS_ERR] = {0, enter_error},
};

int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask) {
    LOCKED;
    struct qp *qp = LIVE(qp, verbs);
    enum ibv_qp_state from = qp->attr.qp_state, to = attr->qp_state;
    if (to > IBV_QPS_ERR || !STEPS[to].enter || mask != (STEPS[to].mask | IBV_QP_STATE) ||
        (to == IBV_QPS_ERR ? from == IBV_QPS_RESET : to != from + 1))
        return errno = EINVAL;
    int error = STEPS[to].enter(qp, attr);
    if (error) return errno = error;
    verbs->state = qp->attr.qp_state = to;
    return 0;
}
