/* Putting requests on queues, with the checks that a provider's library makes. */
#include "standin.h"

static bool is_full(const struct queue *queue) {
    return queue->posted - queue->retired == queue->depth;
}

static unsigned queued_reads(const struct queue *queue) {
    unsigned count = 0;
    for (uint64_t i = queue->retired; i < queue->posted; i++)
        count += slot(queue, i)->wr.opcode == IBV_WR_RDMA_READ;
    return count;
}

static int check_opcode(const struct qp *qp, const struct ibv_send_wr *wr, bool is_inline) {
    const struct profile *profile = PROFILE(qp);
    switch (wr->opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
        return 0;
    case IBV_WR_RDMA_READ:
        if (profile->max_queued_reads && queued_reads(&qp->sends) == profile->max_queued_reads)
            return EINVAL;
        return is_inline || wr->num_sge > profile->device.max_sge_rd ? EINVAL : 0;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        if (profile->device.atomic_cap == IBV_ATOMIC_NONE) return EINVAL;
        return is_inline || wr->num_sge != 1 || wr->sg_list->length != 8 ? EINVAL : 0;
    default:
        return EINVAL;
    }
}

static int queue_send(struct qp *qp, const struct ibv_send_wr *wr) {
    struct queue *queue = &qp->sends;
    const struct profile *profile = PROFILE(qp);
    bool is_inline = wr->send_flags & IBV_SEND_INLINE && !profile->ignores_inline;
    if (qp->verbs.state == IBV_QPS_ERR && profile->stopped_status) return profile->stopped_status;
    if (qp->verbs.state < IBV_QPS_RTS || (uint32_t)wr->num_sge > queue->max_sge) return EINVAL;
    if (is_full(queue)) return profile->full_status;
    if (check_opcode(qp, wr, is_inline)) return EINVAL;

    struct request *request = slot(queue, queue->posted);
    *request = (struct request){*wr, is_inline};
    if (is_inline) {
        char *data = (char *)&request->entries[1];
        uint32_t length = 0;
        for (const struct ibv_sge *it = wr->sg_list; it < wr->sg_list + wr->num_sge; it++) {
            if (it->length > qp->attr.cap.max_inline_data - length) return EINVAL;
            memcpy(data + length, (void *)it->addr, it->length);
            length += it->length;
        }
        request->entries[0] = (struct ibv_sge){(uintptr_t)data, length, 0};
        request->wr.num_sge = 1;
    } else {
        for (int i = 0; i < wr->num_sge; i++) request->entries[i] = wr->sg_list[i];
    }
    queue->posted++;
    return 0;
}

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    LOCKED;
    struct qp *qp = LIVE(qp, verbs);
    int status = 0;
    while (wr && !(status = queue_send(qp, wr))) wr = wr->next;
    if (status) *bad = wr;
    advance(qp);
    return status;
}

static int queue_receives(const struct profile *profile, struct queue *queue,
                          struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    uint64_t before = queue->posted;
    int status = 0;
    for (; wr; wr = wr->next, queue->posted++) {
        if ((uint32_t)wr->num_sge > queue->max_sge) status = EINVAL;
        else if (is_full(queue)) status = profile->full_status;
        if (status) break;
        struct request *request = slot(queue, queue->posted);
        request->wr = (struct ibv_send_wr){.wr_id = wr->wr_id, .num_sge = wr->num_sge};
        for (int i = 0; i < wr->num_sge; i++) request->entries[i] = wr->sg_list[i];
    }
    if (status) *bad = wr;
    uint64_t count = queue->posted - before;
    if (profile->counts_receives_in_a_byte && count && count % 256 == 0)
        die("%s: a chain of %lu receives rings no doorbell", profile->name, count);
    if (before == queue->done) wake_senders(queue);
    return status;
}

int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    LOCKED;
    struct qp *qp = LIVE(qp, verbs);
    int status = verbs->state == IBV_QPS_ERR ? PROFILE(qp)->stopped_status : 0;
    if (verbs->srq || verbs->state == IBV_QPS_RESET) status = EINVAL;
    if (status) *bad = wr;
    else status = queue_receives(PROFILE(qp), &qp->receives, wr, bad);
    advance(qp);
    return status;
}

int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    LOCKED;
    struct srq *srq = LIVE(srq, verbs);
    return queue_receives(PROFILE(srq), &srq->receives, wr, bad);
}
