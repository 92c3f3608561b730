/* Completion queues and their channels. */
#include "standin.h"

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    LOCKED;
    LIVE(context, context_of(context))->life.users++;
    struct channel *channel = allocate(sizeof *channel);
    *channel = (struct channel){{context, open_mailbox(channel), 0}, .life.owner = getpid()};
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    LOCKED;
    end_life(&LIVE(channel, channel)->life, __func__);
    context_of(channel->context)->life.users--;
    return close(channel->fd);
}

static struct completion *entry(const struct cq *cq, int index) {
    return &cq->ring[(cq->head + index) % cq->verbs.cqe];
}

/* Gives a queue a new ring, which is pinned before the old one is let go. */
static int make_ring(struct cq *cq, int entries) {
    const struct profile *profile = PROFILE(cq);
    if (entries < MAX(1, cq->count) || entries > profile->device.max_cqe) return EINVAL;
    struct life charge = {0};
    int error = pin(&charge, 0, profile->size_cq(&entries));
    if (error) return error;
    unpin(&cq->life);
    cq->life.pinned = charge.pinned;
    struct completion *ring = allocate(entries * sizeof *ring);
    for (int i = 0; i < cq->count; i++) ring[i] = *entry(cq, i);
    cq->ring = ring, cq->head = 0, cq->verbs.cqe = entries;
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *verbs, int entries, void *user,
                             struct ibv_comp_channel *channel, int vector) {
    LOCKED;
    struct context *context = LIVE(context, context_of(verbs));
    struct cq *cq = allocate(sizeof *cq);
    cq->verbs = (struct ibv_cq){.context = verbs, .channel = channel, .cq_context = user};
    bool is_valid = vector == 0 && (!channel || LIVE(channel, channel)->verbs.context == verbs);
    int error = is_valid ? make_ring(cq, entries) : EINVAL;
    if (error) return refuse(context->profile.hides_cq_errors ? EIO : error);
    cq->life.owner = getpid();
    context->life.users++;
    if (channel) LIVE(channel, channel)->life.users++;
    return &cq->verbs;
}

int ibv_resize_cq(struct ibv_cq *verbs, int entries) {
    LOCKED;
    struct cq *cq = LIVE(cq, verbs);
    if (!PROFILE(cq)->resizes_cq) return EOPNOTSUPP;
    int error = make_ring(cq, entries);
    if (error && error != EINVAL && PROFILE(cq)->frees_cq_if_resize_fails)
        die("%s: a resize that fails frees the ring that is in use", PROFILE(cq)->name);
    return error;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    LOCKED;
    end_life(&LIVE(cq, cq)->life, __func__);
    context_of(cq->context)->life.users--;
    if (cq->channel) LIVE(channel, cq->channel)->life.users--;
    return 0;
}

void complete(struct ibv_cq *verbs, struct completion completion, bool is_solicited) {
    struct cq *cq = (struct cq *)verbs;
    if (cq->count == verbs->cqe)
        die("a completion queue of %d entries, in process %d, overran", verbs->cqe, cq->life.owner);
    *entry(cq, cq->count) = completion;
    cq->count++;
    bool is_urgent = is_solicited || completion.wc.status != IBV_WC_SUCCESS;
    if (cq->armed == ARMED || (cq->armed == ARMED_SOLICITED && is_urgent)) {
        cq->armed = UNARMED;
        notify(verbs->channel, &cq, sizeof cq);
    }
}

/* Every one of the six providers erases or skips the completions of a destroyed queue pair. */
void erase_completions(struct ibv_cq *verbs, const struct qp *qp) {
    struct cq *cq = (struct cq *)verbs;
    int kept = 0;
    for (int i = 0; i < cq->count; i++) {
        struct completion *completion = entry(cq, i);
        if (completion->qp == qp) completion->queue->retired += completion->slots;
        else *entry(cq, kept++) = *completion;
    }
    cq->count = kept;
}

int poll_cq(struct ibv_cq *verbs, int room, struct ibv_wc *out) {
    struct cq *cq = LIVE(cq, verbs);
    if (cq->traps)
        die("%s: flushing a stopped queue pair that has a shared receive queue follows a null "
            "pointer", PROFILE(cq)->name);
    if (!cq->count) return 0;
    LOCKED;
    int count = MIN(room, cq->count);
    for (int i = 0; i < count; i++) {
        const struct completion *completion = entry(cq, i);
        out[i] = completion->wc;
        completion->queue->retired += completion->slots;
        if (out[i].status != IBV_WC_SUCCESS && PROFILE(cq)->flushes_only_on_failure)
            completion->qp->verbs.state = IBV_QPS_ERR;
    }
    cq->head += count;
    cq->count -= count;
    return count;
}

int req_notify_cq(struct ibv_cq *verbs, int solicited_only) {
    LOCKED;
    struct cq *cq = LIVE(cq, verbs);
    if (!verbs->channel) die("%s: the queue has no channel", __func__);
    if (solicited_only && PROFILE(cq)->refuses_solicited_arming) return -EOPNOTSUPP;
    if (cq->armed != ARMED) cq->armed = solicited_only ? ARMED_SOLICITED : ARMED;
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **verbs, void **user) {
    LIVE(channel, channel);
    for (struct cq *cq; read(channel->fd, &cq, sizeof cq) > 0;) {
        LOCKED;
        if (!cq->life.owner) continue;
        cq->life.unacknowledged++;
        *verbs = &cq->verbs, *user = cq->verbs.cq_context;
        return 0;
    }
    return -1;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {
    LOCKED;
    if ((LIVE(cq, cq)->life.unacknowledged -= (int)count) < 0) die("%s: too many", __func__);
}
