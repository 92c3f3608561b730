/* Byway: tagged messages, collectives, one-sided access and paged transfers over RDMA, shared memory
 * and TCP.
 *
 * This header is the reference, and docs/c.md is the manual. These rules hold for every call.
 *
 * Results. A call returns BYWAY_OK or a negative BYWAY_ERR_ code, and byway_last_error() then has
 * the full message. A call that looks for something can also return BYWAY_PENDING. A call that
 * fails makes no object, and sets the handle that it would have given to NULL or BYWAY_NO_REQUEST.
 *
 * Pointers. None may be NULL unless its call says so, or it leads to no bytes at all. The calls
 * that free an object accept NULL. Only the buffers of a request or a prepared collective, and the
 * memory of a window, are used after their call has returned.
 *
 * GPUs. The buffers of a message, a collective, a put or a get, and the memory of a window, may be a
 * GPU's. Byway tells that from the pointer, and by default waits for all the work that is queued on
 * that GPU; see byway_stream. Accumulates, atomics, lists of pages and notifications refuse GPU
 * memory with BYWAY_ERR_INVALID. Every other pointer must be the host's.
 *
 * Timeouts. A call that can wait takes a byway_timeout. Whatever its peer is doing, it then gives
 * its buffer back in time, and the peer is kept. That costs a long message a copy, so prefer
 * BYWAY_FOREVER: a peer that dies ends the wait anyway. Three calls are bounded by settings instead:
 * byway_join by BYWAY_JOIN_TIMEOUT, and byway_shutdown and byway_close by BYWAY_CLOSE_TIMEOUT.
 *
 * Options. A struct that starts with `size` may grow in later releases. Zero it, and set `size` to
 * its sizeof. A zero always asks for the default, and a NULL pointer for all the defaults.
 *
 * Threads. One thread at a time uses an endpoint and what came from it, unless it was opened with
 * BYWAY_SHARED. No thread may free an object that another is using.
 *
 * Fork. In a child of fork, calls on an inherited endpoint and on what came from it give
 * BYWAY_ERR_FORKED and do nothing. The child may open endpoints of its own.
 *
 * Offsets and lengths are in bytes. Counts and displacements are in elements.
 */
#ifndef BYWAY_H
#define BYWAY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Results ---- */

enum {
    BYWAY_OK = 0,
    /* What the call looks for has not come within its timeout. Nothing has failed. */
    BYWAY_PENDING = 1,

    /* An argument is bad: a null pointer, an unknown constant, a stale handle, a bad layout or
     * address, or arguments that do not fit together. Nothing was done. A collective also gives it
     * if the members disagree, or if its group has been closed. */
    BYWAY_ERR_INVALID = -1,
    /* A setting is unknown or has a bad value. */
    BYWAY_ERR_SETTING = -2,
    /* The system, a device or a transport refused something. */
    BYWAY_ERR_SYSTEM = -3,
    /* The ranks of a job could not meet. */
    BYWAY_ERR_JOIN = -4,
    /* The endpoint has been shut down. */
    BYWAY_ERR_CLOSED = -5,
    /* The endpoint belongs to the process that forked this one. */
    BYWAY_ERR_FORKED = -6,
    /* A fault in Byway. Please report its message. A fault inside the engine, which may have left
     * a device with memory that it must not keep, prints its message and aborts the process. */
    BYWAY_ERR_INTERNAL = -7,

    /* The peer was never added, was removed, or was a client that has left. */
    BYWAY_ERR_UNKNOWN_PEER = -10,
    /* No connection could be made. */
    BYWAY_ERR_UNREACHABLE = -11,
    /* The peer died, or its connection broke or was cut. A peer that lives may yet store what a put
     * or a transfer had sent to it. */
    BYWAY_ERR_PEER_LOST = -12,
    /* The connection was closed in good order. */
    BYWAY_ERR_PEER_LEFT = -13,

    /* The timeout passed. A send has delivered nothing, unless it is confirmed, and a receive has
     * lost no message. A put or an accumulate may take effect until the next flush. Nothing touches
     * the pages of a transfer again. A collective has closed its group. */
    BYWAY_ERR_TIMED_OUT = -20,
    /* The request was cancelled before it had any effect, unless it was a collective. */
    BYWAY_ERR_CANCELLED = -21,
    /* The transfer was aborted part-way. Nothing touches its pages again, at either end. */
    BYWAY_ERR_ABORTED = -22,
    /* The transfer timed out while its peer was stopped. Its pages are free after byway_flush. */
    BYWAY_ERR_IN_DOUBT = -23,
    /* The link failed under an atomic by the window's NIC, which was applied once or not at all. */
    BYWAY_ERR_UNCERTAIN = -24,
    /* Too much already waits for the peer. Nothing was started, so try again later. */
    BYWAY_ERR_BACKLOG = -25,

    /* The message was longer than its buffer, which holds its start. The status describes it all. */
    BYWAY_ERR_TRUNCATED = -30,
    /* The sender took its message back after this receive had matched it. */
    BYWAY_ERR_WITHDRAWN = -31,

    /* A range or a page does not lie within the window. No byte was touched. */
    BYWAY_ERR_OUTSIDE_WINDOW = -40,
    /* The key does not give the right that the operation needs. No byte was touched. */
    BYWAY_ERR_FORBIDDEN = -41,
    /* The bytes are not a key that is in force. */
    BYWAY_ERR_BAD_KEY = -42,
    /* The window's owner has revoked the key. */
    BYWAY_ERR_REVOKED = -43
};

/* The name of a result, such as "BYWAY_ERR_PEER_LOST". It is never NULL, and lasts for ever. */
const char *byway_result_name(int result);

/* The message of the last call that failed on this thread, or "". It says what failed, at which
 * peer or device, and why. It lasts until another call fails on this thread. */
const char *byway_last_error(void);

/* 1 if a result means that a peer is gone or cannot be reached, and otherwise 0. One departure can
 * give any of UNKNOWN_PEER, UNREACHABLE, PEER_LOST and PEER_LEFT. */
int byway_means_peer_gone(int result);

/* The library's version, such as "0.1.0". */
const char *byway_version(void);

/* ---- Timeouts, streams, layouts and numbers ---- */

/* Nanoseconds. Any negative number means no limit. */
typedef int64_t byway_timeout;
#define BYWAY_FOREVER ((byway_timeout)-1)
#define BYWAY_MILLISECONDS(n) ((byway_timeout)((n) * INT64_C(1000000)))
#define BYWAY_SECONDS(n) ((byway_timeout)((n) * INT64_C(1000000000)))

/* A cudaStream_t or a CUstream, which needs no cast.
 *
 * As an `after`, it names the work that an operation waits for before it touches a GPU's memory:
 * what is queued on that stream when the operation starts. A call that gives a request does not
 * block for that. NULL stands for all that this process has queued on the memory's GPU, on any
 * stream; cudaStreamLegacy is the default stream alone. Host memory waits for nothing, even if it is
 * pinned. Once an operation is complete, any kernel may use its buffer. */
typedef void *byway_stream;
/* As an `after`, this says that no kernel or copy is using the memory. */
#define BYWAY_AFTER_NOTHING ((byway_stream)-1)

/* `count` repeats, with `stride` bytes from the start of one to the start of the next. */
typedef struct byway_level {
    size_t count;
    size_t stride;
} byway_level;

/* A block of bytes that is repeated by the first `depth` levels, innermost first. Blocks that are
 * written, or are a GPU's, must not overlap. One column of a matrix of doubles with 100 rows of 50
 * is {.block = 8, .depth = 1, .levels = {{100, 50 * 8}}}. */
typedef struct byway_layout {
    size_t block;
    size_t depth;
    byway_level levels[3];
} byway_layout;

/* The type of a number. Integers wrap, and floats round to nearest even. */
typedef int byway_type;
enum {
    BYWAY_INT8 = 1,
    BYWAY_UINT8 = 2,
    BYWAY_INT16 = 3,
    BYWAY_UINT16 = 4,
    BYWAY_INT32 = 5,
    BYWAY_UINT32 = 6,
    BYWAY_INT64 = 7,
    BYWAY_UINT64 = 8,
    BYWAY_FLOAT = 9,
    BYWAY_DOUBLE = 10,
    /* IEEE 754's binary16, and the upper half of a float. */
    BYWAY_FLOAT16 = 11,
    BYWAY_BFLOAT16 = 12
};

/* How a number is combined with an operand. */
typedef int byway_op;
enum {
    BYWAY_SUM = 1,
    BYWAY_PRODUCT = 2,
    BYWAY_MIN = 3,
    BYWAY_MAX = 4,
    /* These three are for integers. */
    BYWAY_AND = 5,
    BYWAY_OR = 6,
    BYWAY_XOR = 7,
    /* Takes the operand. */
    BYWAY_REPLACE = 8,
    /* Leaves the number alone, so that it can be fetched atomically. It needs BYWAY_READ. */
    BYWAY_NO_OP = 9,
    /* Adds the operand times a scalar. */
    BYWAY_SCALED_SUM = 10,
    /* Takes the operand if the number has the same bits as a scalar. */
    BYWAY_REPLACE_IF = 11,

    /* The rest are for collectives. These two take the byway_located_ struct that has the least or
     * the greatest value. A NaN beats any number, and a tie takes the lower index. */
    BYWAY_MIN_LOC = 12,
    BYWAY_MAX_LOC = 13,
    /* The caller's own function, applied in order of rank or in any order; see byway_collective. */
    BYWAY_OWN_ORDERED = 14,
    BYWAY_OWN_COMMUTATIVE = 15
};

/* ---- Endpoints ---- */

/* One end of any number of connections. */
typedef struct byway_endpoint byway_endpoint;

enum {
    /* Any number of threads may use the endpoint at once, at the price of a lock in each call. The
     * lock is never held while a thread waits. */
    BYWAY_SHARED = 1,
    /* The BYWAY_* variables of the environment are not read, but for BYWAY_LOG and a job's. */
    BYWAY_IGNORE_ENVIRONMENT = 2,
    /* Promises that only the memory of windows may be a GPU's. A process that uses CUDA is then
     * spared a question to the driver about each buffer. */
    BYWAY_HOST_BUFFERS = 4
};

typedef struct byway_options {
    size_t size;
    uint64_t flags;
    /* Two lists of settings such as "BYWAY_LISTEN=any", each ended by NULL. The names and values
     * are those of the variables in docs/settings.md. The environment overrides `defaults`, and
     * `settings` overrides the environment. */
    const char *const *defaults;
    const char *const *settings;
    /* The phrase that peers must know in order to connect by host:port. It overrides
     * BYWAY_SECRET_FILE. With neither, the secret is random and travels in the address. */
    const char *secret;
} byway_options;

/* Opens an endpoint. Only its own host can reach it, unless BYWAY_LISTEN says otherwise. */
int byway_open(const byway_options *options, byway_endpoint **endpoint);

/* Delivers what was sent, and says goodbye to each peer, for at most BYWAY_CLOSE_TIMEOUT. Every
 * request and key has then ended, and no buffer or window is touched again. Calls that wait on
 * other threads fail, as do later ones. Nothing is freed.
 *
 * A peer on this host that is stopped in the middle of a copy holds this up until it resumes or
 * dies. An error means that something which was sent may not have arrived. */
int byway_shutdown(byway_endpoint *endpoint);

/* Shuts the endpoint down if need be, and then frees it whatever the result, along with every
 * request, queue, group, prepared collective, window and remote window that came from it. */
int byway_close(byway_endpoint *endpoint);

/* The endpoint's BYWAY_CLOSE_TIMEOUT: how long its user will wait for a peer before cutting it off. */
int byway_get_close_timeout(byway_endpoint *endpoint, byway_timeout *timeout);

/* The endpoint's counters and histograms in Prometheus's text format. free() the text. */
int byway_telemetry(byway_endpoint *endpoint, char **text);

/* ---- Peers ---- */

/* An endpoint's name for a peer. It means nothing to another endpoint, and is never reused.
 * Zero names nobody. */
typedef uint64_t byway_peer;
/* Any source in a receive, and every peer in a flush. */
#define BYWAY_ANY_PEER UINT64_MAX

enum { BYWAY_ADDRESS_LEN = 64, BYWAY_ADDRESS_TEXT_SIZE = 129 };

/* All that it takes to connect to an endpoint. It holds the endpoint's secret. */
typedef struct byway_address {
    uint8_t bytes[BYWAY_ADDRESS_LEN];
} byway_address;

int byway_get_address(byway_endpoint *endpoint, byway_address *address);

/* Writes an address as hexadecimal digits and a NUL, in BYWAY_ADDRESS_TEXT_SIZE bytes. */
int byway_address_to_text(const byway_address *address, char *text);

/* Reads that text, in either case. White space is ignored. */
int byway_address_from_text(const char *text, byway_address *address);

/* The TCP port on which the endpoint listens for other hosts, or 0 if it does not. */
int byway_get_port(byway_endpoint *endpoint, uint16_t *port);

/* Makes a peer known by the `len` bytes of its address. Nothing is connected until it is first
 * used. Adding a known peer gives the same name, and lets a failed connection be tried again. An
 * endpoint may add itself. A process that restarts is a new peer, with a new address. */
int byway_add_peer(byway_endpoint *endpoint, const void *address, size_t len, byway_peer *peer);

/* Connects to the endpoint that listens at "host:port", and has the same secret as this one. If
 * none has answered in time, the result is BYWAY_ERR_UNREACHABLE. */
int byway_connect(byway_endpoint *endpoint, const char *service, byway_peer *peer,
                  byway_timeout timeout);

/* Starts to connect to a peer if need be, and gives BYWAY_PENDING until it is connected. Unless
 * `names` is NULL, it then gets the transports that carry the peer's traffic, quickest first and
 * separated by commas. free() them. */
int byway_transports_to(byway_endpoint *endpoint, byway_peer peer, char **names,
                        byway_timeout timeout);

/* Delivers what was sent to a peer, disconnects it and forgets it. It is removed whatever the
 * result. Its unread messages can still be received. */
int byway_remove_peer(byway_endpoint *endpoint, byway_peer peer, byway_timeout timeout);

/* Forgets a peer without waiting, and discards its unread messages. Its requests fail with
 * BYWAY_ERR_PEER_LOST, and it sees this endpoint as lost. It may have left already.
 *
 * A peer on this host that is stopped in the middle of a copy keeps that one buffer or window until
 * it resumes or dies, so its request or byway_window_free waits for that. */
int byway_cut_off(byway_endpoint *endpoint, byway_peer peer);

/* Refuses every peer that calls from now on. Those that are connected carry on. */
int byway_stop_accepting(byway_endpoint *endpoint);

enum {
    /* A peer has connected, or answered our call. It need never have been added. */
    BYWAY_JOINED = 1,
    /* Its connection has ended. Its messages that had arrived can still be received. */
    BYWAY_LEFT = 2,
    /* Its unread messages were discarded after it had left, to keep to BYWAY_DEPARTED_LIMIT. */
    BYWAY_DISCARDED = 3,
    /* Events went unread for too long, and were dropped. */
    BYWAY_MISSED = 4
};

typedef struct byway_event {
    int kind;
    /* Why the peer left, or BYWAY_OK. */
    int result;
    /* BYWAY_ANY_PEER for BYWAY_MISSED. */
    byway_peer peer;
    /* How many events were missed. */
    uint64_t missed;
    /* The message of `result`, or "". It lasts until this thread next gets an event. */
    const char *message;
} byway_event;

/* Takes the oldest unread event, or gives BYWAY_PENDING. */
int byway_next_event(byway_endpoint *endpoint, byway_event *event, byway_timeout timeout);

/* ---- Requests and completion queues ---- */

/* An operation that has been started, by a call whose name starts with `byway_i` or ends in `_start`.
 * The call fails if the operation is refused at once, as when its peer is known to be gone. Otherwise
 * its buffers belong to it until its outcome has been taken, once, from byway_test, byway_wait or a
 * queue. The handle is then stale, and using it gives BYWAY_ERR_INVALID. */
typedef uint64_t byway_request;
#define BYWAY_NO_REQUEST UINT64_C(0)

/* What an operation moved. */
typedef struct byway_status {
    /* The sender of a message that was received. Otherwise the peer that was addressed. */
    byway_peer peer;
    uint64_t tag;
    size_t len;
    /* The message's user data, if `has_data` is 1. */
    uint64_t data;
    int has_data;
} byway_status;

/* Gives a request's outcome, or BYWAY_PENDING if it has none within the timeout. It then runs on.
 * `status` may be NULL, here and everywhere. It is filled for BYWAY_OK and BYWAY_ERR_TRUNCATED. */
int byway_wait(byway_endpoint *endpoint, byway_request request, byway_status *status,
               byway_timeout timeout);

/* byway_wait with a timeout of 0, which polls once. */
int byway_test(byway_endpoint *endpoint, byway_request request, byway_status *status);

/* Asks for a request to end, and never waits. Its outcome tells what came of that, and must still
 * be taken. A paged transfer is aborted, and gives BYWAY_ERR_ABORTED unless it had finished. A
 * collective that has not finished gives BYWAY_ERR_CANCELLED, and closes its group. Anything else
 * gives BYWAY_ERR_CANCELLED if it has not begun to move data, or else runs on. */
int byway_cancel(byway_endpoint *endpoint, byway_request request);

/* Makes the work that is queued on a stream from now on wait until a request has ended, with any
 * outcome, which must still be taken. It does not block. `gpu` is the stream's device, as for
 * cudaSetDevice, and NULL is its default stream.
 *
 * An operation that is started later, after that stream or after all work, waits for the request
 * too. So start all the requests of an exchange before holding a stream for any of them. */
int byway_hold_stream(byway_endpoint *endpoint, byway_request request, int gpu,
                      byway_stream stream);

/* Collects the outcomes of an endpoint's requests, in the order that they end. It has no limit. */
typedef struct byway_queue byway_queue;

typedef struct byway_completion {
    /* It is stale by now. */
    byway_request request;
    void *context;
    /* For other results than BYWAY_OK and BYWAY_ERR_TRUNCATED, only its `peer` is set. */
    byway_status status;
    /* The message of `result`, or "". It lasts until this thread next gets completions. */
    const char *message;
    int result;
} byway_completion;

int byway_queue_create(byway_endpoint *endpoint, byway_queue **queue);

/* Fails while the queue has requests whose completions have not been taken. */
int byway_queue_free(byway_queue *queue);

/* Has a request's outcome go to a queue, with `context`, even if it has ended already. It can
 * still be cancelled, but not tested or waited for. */
int byway_queue_add(byway_queue *queue, byway_request request, void *context);

/* Takes from 1 to `capacity` completions and sets `count`, or sets it to 0 and gives BYWAY_PENDING.
 * A request that has failed does not make this call fail. */
int byway_queue_wait(byway_queue *queue, byway_completion *completions, size_t capacity,
                     size_t *count, byway_timeout timeout);

/* A descriptor for poll or epoll, which becomes readable when anything happens after byway_arm: a
 * message, a completion or an event. Nobody reads it or closes it. */
int byway_get_fd(byway_endpoint *endpoint, int *fd);

/* Prepares for one sleep on the descriptor, by one thread. BYWAY_OK means that it may sleep.
 * BYWAY_PENDING means that something has happened since this thread's last call, so look again. */
int byway_arm(byway_endpoint *endpoint);

/* ---- Tagged messages ----
 *
 * A message takes the oldest receive that accepts it, and a receive the oldest such message.
 * Messages from one sender never overtake each other. All 64 bits of a tag are the user's. */

/* As the bits to ignore, this accepts any tag. */
#define BYWAY_ANY_TAG UINT64_MAX

enum {
    /* The send is complete only when a receive has taken the message. */
    BYWAY_SYNCHRONOUS = 1,
    /* The send is complete only when the whole message is at the peer, received or not. */
    BYWAY_CONFIRMED = 2,
    /* The message carries `data`. */
    BYWAY_WITH_DATA = 4
};

typedef struct byway_send_options {
    size_t size;
    uint64_t flags;
    /* 64 bits for the receiver's status, which play no part in matching. */
    uint64_t data;
    /* The blocks to send, within the buffer's `len` bytes. */
    const byway_layout *layout;
    /* The work to wait for, if the buffer is a GPU's. */
    byway_stream after;
} byway_send_options;

typedef struct byway_recv_options {
    size_t size;
    /* The bits of the tag to disregard. */
    uint64_t ignore;
    /* The blocks to fill, within the buffer's `len` bytes. */
    const byway_layout *layout;
    /* The work to wait for, if the buffer is a GPU's. */
    byway_stream after;
} byway_recv_options;

/* Sends a message, and returns when `data` may be changed. A long one waits for its receive, so two
 * peers that both send first should start their receives before that. */
int byway_send(byway_endpoint *endpoint, byway_peer peer, uint64_t tag, const void *data,
               size_t len, byway_timeout timeout);
int byway_send_with(byway_endpoint *endpoint, byway_peer peer, uint64_t tag, const void *data,
                    size_t len, const byway_send_options *options, byway_timeout timeout);
int byway_isend(byway_endpoint *endpoint, byway_peer peer, uint64_t tag, const void *data,
                size_t len, const byway_send_options *options, byway_request *request);

/* Sends a message without waiting or a request. It is copied if it cannot go at once. With 64 MiB
 * of such copies about, the result is BYWAY_ERR_BACKLOG. If its peer goes without it, a later call
 * or an event says so. If `data` is a GPU's, this waits for that GPU's work and for the copy. */
int byway_send_copy(byway_endpoint *endpoint, byway_peer peer, uint64_t tag, const void *data,
                    size_t len);

/* Receives a message. One from BYWAY_ANY_PEER waits on when a peer dies. */
int byway_recv(byway_endpoint *endpoint, byway_peer peer, uint64_t tag, void *buffer, size_t len,
               byway_status *status, byway_timeout timeout);
int byway_recv_with(byway_endpoint *endpoint, byway_peer peer, uint64_t tag, void *buffer,
                    size_t len, const byway_recv_options *options, byway_status *status,
                    byway_timeout timeout);
int byway_irecv(byway_endpoint *endpoint, byway_peer peer, uint64_t tag, void *buffer, size_t len,
                const byway_recv_options *options, byway_request *request);

/* Describes the message that a receive would take, or gives BYWAY_PENDING. */
int byway_probe(byway_endpoint *endpoint, byway_peer peer, uint64_t tag, uint64_t ignore,
                byway_status *status, byway_timeout timeout);

/* Receives a message of unknown length into new memory, or gives BYWAY_PENDING. `*data` is NULL
 * unless the result is BYWAY_OK; free() it. A message of more than `limit` bytes is discarded, with
 * BYWAY_ERR_TRUNCATED. With a timeout of 0 this never waits: a long message goes on arriving
 * between calls, and a later one gets it. */
int byway_recv_alloc(byway_endpoint *endpoint, byway_peer peer, uint64_t tag, uint64_t ignore,
                     size_t limit, void **data, byway_status *status, byway_timeout timeout);

/* ---- Jobs and groups ---- */

/* Peers in an order that they all agree on, one of which is this endpoint. */
typedef struct byway_group byway_group;

/* Opens an endpoint, and joins the job that `byway run`, mpirun, srun or the BYWAY_RANK variables
 * started. With no launcher it is a job of one. `world` gets the group of all its ranks. */
int byway_join(const byway_options *options, byway_endpoint **endpoint, byway_group **world);

/* Makes a group of peers that are in no job, in which this endpoint is members[rank]. Every member
 * gives the same id and members. The id tells apart groups of the same members that are made before
 * either is used. */
int byway_group_create(byway_endpoint *endpoint, uint32_t id, const byway_peer *members,
                       uint32_t size, uint32_t rank, byway_group **group);

/* As a colour, this makes no group for the member, whose `made` is then NULL. */
#define BYWAY_NO_COLOUR INT64_C(-1)

/* Makes a group of the members that give the same colour, in order of `key` and then of rank. This
 * and the next two are collectives on `group`. */
int byway_group_split(byway_group *group, int64_t colour, int64_t key, byway_group **made,
                      byway_timeout timeout);

/* Makes a group of the members on this host, in order of rank. */
int byway_group_split_by_host(byway_group *group, byway_group **made, byway_timeout timeout);

/* Makes a group of the same members, whose collectives are independent of the original's. */
int byway_group_duplicate(byway_group *group, byway_group **made, byway_timeout timeout);

/* Makes a group of the members that have these ranks, in this order. Only they call it, all with
 * the same list, and it does not wait. */
int byway_group_select(byway_group *group, const uint32_t *ranks, size_t count, byway_group **made);

/* Closes a group if it is still open, and makes one of the members that survive, in order of rank.
 * Each of them calls it, and all get the same members. After BYWAY_ERR_TIMED_OUT it can be called
 * again. */
int byway_group_shrink(byway_group *group, byway_group **made, byway_timeout timeout);

/* Frees a group. Its collectives that have been started or prepared, and groups that were made out
 * of it, are not affected. */
int byway_group_free(byway_group *group);

/* This member's rank, and the number of members. Both are 0 for NULL. */
uint32_t byway_rank(const byway_group *group);
uint32_t byway_size(const byway_group *group);

/* The peer that has a rank. */
int byway_member(const byway_group *group, uint32_t rank, byway_peer *peer);

/* ---- Collectives ----
 *
 * Every member of a group starts the same collectives in the same order, and any number may be under
 * way. Different threads may use different groups of a shared endpoint at once. Every member gets
 * the same bits from an allreduce.
 *
 * A collective succeeds nowhere until every member has started it with the same kind, root, type,
 * operation and lengths. If they disagree, it gives BYWAY_ERR_INVALID at each of them, with a
 * message that says how. One whose arguments are refused at some members fails at the others too.
 *
 * Once a collective has failed, timed out or been cancelled, its output is undefined and its group
 * refuses more; see byway_group_shrink. Only a refusal at every member leaves the group open. */

/* In those that end in V, the members' parts may differ in length. */
enum {
    /* Is complete once every member has started it. It flushes nothing. */
    BYWAY_BARRIER = 1,
    /* Copies the root's `output` to every member's. */
    BYWAY_BROADCAST = 2,
    /* The root gets each member's input as a part. GATHERV takes the root's `output_counts`. */
    BYWAY_GATHER = 3,
    BYWAY_GATHERV = 4,
    /* Each member gets its part of the root's input. SCATTERV takes the root's `input_counts`. */
    BYWAY_SCATTER = 5,
    BYWAY_SCATTERV = 6,
    /* Every member gets each member's input as a part. ALLGATHERV takes `output_counts`. */
    BYWAY_ALLGATHER = 7,
    BYWAY_ALLGATHERV = 8,
    /* Each member gets its part of every member's input. ALLTOALLV takes both kinds of counts, or
     * in place only `output_counts`. */
    BYWAY_ALLTOALL = 9,
    BYWAY_ALLTOALLV = 10,
    /* The root, or every member, gets all the inputs combined element by element. */
    BYWAY_REDUCE = 11,
    BYWAY_ALLREDUCE = 12,
    /* Each member gets its part of that. REDUCE_SCATTERV takes `input_counts`. */
    BYWAY_REDUCE_SCATTER = 13,
    BYWAY_REDUCE_SCATTERV = 14,
    /* Each member gets the inputs up to its own combined, with or without its own. The exclusive
     * scan leaves the output of rank 0 alone. */
    BYWAY_SCAN = 15,
    BYWAY_EXCLUSIVE_SCAN = 16
};

/* As the input, this makes the output the call's one buffer. Where a member has a buffer of parts,
 * the output is that buffer, and the member's own part lies at its own place in it. A reduce-scatter
 * leaves its result there. Away from the root, the output is the member's own data. */
#define BYWAY_IN_PLACE ((const void *)-1)

/* The elements of BYWAY_MIN_LOC and BYWAY_MAX_LOC, for each type that they take. */
typedef struct { int32_t value; uint32_t index; } byway_located_int32;
typedef struct { uint32_t value; uint32_t index; } byway_located_uint32;
typedef struct { float value; uint32_t index; } byway_located_float;
typedef struct { int64_t value; uint64_t index; } byway_located_int64;
typedef struct { uint64_t value; uint64_t index; } byway_located_uint64;
typedef struct { double value; uint64_t index; } byway_located_double;

/* A collective and its arguments. It starts with `size`, as options do. A buffer or an array that
 * the call does not use at this member is ignored, such as a gather's output away from the root. */
typedef struct byway_collective {
    size_t size;
    int kind;
    uint32_t root;

    /* What this member gives, or BYWAY_IN_PLACE. It must not overlap the output. */
    const void *input;
    size_t input_len;
    /* The blocks to use, within `input_len` bytes. Parts count as if they lay side by side. */
    const byway_layout *input_layout;
    /* The elements in each member's part, and before its start. With no displacements, the parts
     * lie side by side in order of rank. Both arrays are copied. */
    const size_t *input_counts;
    const size_t *input_displacements;

    /* Where the result goes, described in the same way. Its parts must not overlap. */
    void *output;
    size_t output_len;
    const byway_layout *output_layout;
    const size_t *output_counts;
    const size_t *output_displacements;

    /* The elements are numbers of `type`, or else anything of `element_size` bytes. With neither,
     * they are bytes, which agree with any type in a call that combines nothing. */
    byway_type type;
    /* How a reduction combines them. Any operation but BYWAY_REPLACE_IF will do. BYWAY_REPLACE gives
     * the last rank's element, and BYWAY_NO_OP the first's. A NaN from any member gives a NaN. */
    byway_op op;
    size_t element_size;
    /* One number, by which BYWAY_SCALED_SUM multiplies the sum. It is copied. */
    const void *scalar;

    /* For BYWAY_OWN_ORDERED and BYWAY_OWN_COMMUTATIVE. It replaces each of `count` elements of
     * `right` with the result of combining left[n] and right[n], and must be associative. The arrays
     * are the host's, do not overlap, and are aligned for any type of up to 16 bytes' alignment.
     *
     * It runs inside Byway, on any thread, until the outcome has been taken. So it must be quick and
     * must return, and a call that it makes on the same endpoint fails with BYWAY_ERR_INVALID. */
    void (*combine)(const void *left, void *right, size_t count, void *context);
    void *context;

    /* The work to wait for, if a buffer is a GPU's. */
    byway_stream after;
} byway_collective;

/* Does a collective, and waits for it. No other thread may start one on the group meanwhile. */
int byway_collective_run(byway_group *group, const byway_collective *collective,
                         byway_timeout timeout);

/* Starts a collective, which advances while the caller computes. Its status says nothing. */
int byway_collective_start(byway_group *group, const byway_collective *collective,
                           byway_request *request);

/* A collective that can be started many times, on whatever its buffers then hold. */
typedef struct byway_prepared byway_prepared;

/* Prepares a collective, which involves no other member. Its buffers, `context` and `after` must
 * last for as long as it is started. Lengths that do not fit together are found by each start. */
int byway_collective_prepare(byway_group *group, const byway_collective *collective,
                             byway_prepared **prepared);

/* As byway_collective_start. The outcome of its last start must have been taken. */
int byway_prepared_start(byway_prepared *prepared, byway_request *request);

/* Frees a prepared collective. If it has been started, that request runs on. */
int byway_prepared_free(byway_prepared *prepared);

/* Short forms of byway_collective_run for contiguous buffers. `len` is the bytes in one member's
 * part, and `count` the elements in each buffer. Any `input` may be BYWAY_IN_PLACE. */
int byway_barrier(byway_group *group, byway_timeout timeout);
int byway_broadcast(byway_group *group, uint32_t root, void *data, size_t len,
                    byway_timeout timeout);
int byway_gather(byway_group *group, uint32_t root, const void *input, void *output, size_t len,
                 byway_timeout timeout);
int byway_scatter(byway_group *group, uint32_t root, const void *input, void *output, size_t len,
                  byway_timeout timeout);
int byway_allgather(byway_group *group, const void *input, void *output, size_t len,
                    byway_timeout timeout);
int byway_alltoall(byway_group *group, const void *input, void *output, size_t len,
                   byway_timeout timeout);
int byway_reduce(byway_group *group, uint32_t root, const void *input, void *output, size_t count,
                 byway_type type, byway_op op, byway_timeout timeout);
int byway_allreduce(byway_group *group, const void *input, void *output, size_t count,
                    byway_type type, byway_op op, byway_timeout timeout);

/* ---- Windows ----
 *
 * A window is memory that peers read and write while its owner makes no call. docs/one-sided.md
 * has the memory model. */

typedef struct byway_window byway_window;

enum {
    /* Takes pages from the system's reserve of huge ones. */
    BYWAY_HUGE_PAGES = 1,
    /* Takes pages from `numa_node` alone. */
    BYWAY_ON_NODE = 2,
    /* The owner's NIC does the atomics, so only peers that are linked through it can take part. */
    BYWAY_NIC_ATOMICS = 4,
    /* Refuses memory that is not a GPU's. */
    BYWAY_ON_GPU = 8
};

typedef struct byway_window_options {
    size_t size;
    uint64_t flags;
    uint64_t numa_node;
    /* The work that making a key and starting a transfer wait for, if the memory is a GPU's. A
     * stream must last as long as the window. Peers' operations wait for no work here. */
    byway_stream after;
} byway_window_options;

/* Makes a window of zeroed bytes, which peers on this host map and use directly. */
int byway_window_allocate(byway_endpoint *endpoint, size_t len, const byway_window_options *options,
                          byway_window **window);

/* Makes a window of the caller's memory, which must last until byway_window_free has succeeded or
 * the endpoint has been shut down. Of the flags, BYWAY_NIC_ATOMICS applies to the host's memory,
 * and BYWAY_ON_GPU to a GPU's. A window on a GPU takes no accumulates or atomics. */
int byway_window_over(byway_endpoint *endpoint, void *memory, size_t len,
                      const byway_window_options *options, byway_window **window);

/* Revokes the window's keys, waits for its transfers, and frees it. After BYWAY_ERR_TIMED_OUT the
 * window and its memory are still in use, and the call can be repeated. A stopped peer holds it up;
 * see byway_window_users. */
int byway_window_free(byway_window *window, byway_timeout timeout);

/* Lists the peers that have attached the window, or are at the far end of its transfers. After
 * byway_window_free has timed out they are those that hold it up, and byway_remove_peer with a
 * timeout of 0, or byway_cut_off, ends that. free() the list. */
int byway_window_users(byway_window *window, byway_peer **peers, size_t *count);

/* Where the window starts, and its length. They are NULL and 0 for NULL. */
void *byway_window_data(const byway_window *window);
size_t byway_window_len(const byway_window *window);

/* The rights that a key gives. The first two are also the directions of a paged transfer. */
enum { BYWAY_READ = 1, BYWAY_WRITE = 2, BYWAY_ATOMIC = 4 };

/* Opens part of a window to any peer that has its bytes, or its id. */
typedef struct byway_key {
    /* They can travel by any channel, and last until the key is revoked or the window freed. */
    const void *bytes;
    size_t len;
    uint64_t id;
} byway_key;

/* Makes a key to a range, from whose start its holders count offsets. On an RDMA device this
 * registers the range. A key to the whole window with BYWAY_READ | BYWAY_WRITE also serves the
 * window's own transfers, which otherwise register it on first use. */
int byway_window_key(byway_window *window, size_t offset, size_t len, unsigned rights,
                     byway_key *key);

/* Ends a key, and returns once no peer can use it and all their writes have landed. After
 * BYWAY_ERR_TIMED_OUT it can be called again. */
int byway_revoke(byway_window *window, uint64_t key_id, byway_timeout timeout);

/* ---- One-sided access ---- */

/* The part of a peer's window that a key opens. */
typedef struct byway_remote byway_remote;

/* Opens a window by the bytes of a key, whose owner must be a peer or this endpoint. It takes a
 * round trip, for which the owner makes no call. */
int byway_attach(byway_endpoint *endpoint, const void *key, size_t len, byway_remote **remote,
                 byway_timeout timeout);
int byway_attach_by_id(byway_endpoint *endpoint, byway_peer owner, uint64_t key_id,
                       byway_remote **remote, byway_timeout timeout);

/* Starts to attach. The remote window can be used once the request has succeeded, and must be
 * detached whatever its outcome. */
int byway_iattach(byway_endpoint *endpoint, const void *key, size_t len, byway_remote **remote,
                  byway_request *request);

/* Frees a remote window. Operations that have started on it run on. */
int byway_detach(byway_remote *remote);

/* The peer whose memory it is, and its length. They are BYWAY_ANY_PEER and 0 for NULL. */
byway_peer byway_remote_owner(const byway_remote *remote);
size_t byway_remote_len(const byway_remote *remote);

typedef struct byway_access_options {
    size_t size;
    /* The blocks of the local buffer, within its `len` bytes. */
    const byway_layout *local;
    /* The blocks in the window, from `offset`. They hold as many bytes as the local ones. */
    const byway_layout *remote;
    /* One number, for BYWAY_SCALED_SUM and BYWAY_REPLACE_IF. */
    const void *scalar;
    /* An accumulate puts the numbers that it found here, side by side. */
    void *old;
    /* The work to wait for, if the local buffer is a GPU's. */
    byway_stream after;
} byway_access_options;

/* Writes to a window, and is complete when `data` may be changed. A flush makes it visible there.
 * Puts and gets are not ordered with each other, so flush between two that overlap. */
int byway_put(byway_remote *remote, size_t offset, const void *data, size_t len,
              const byway_access_options *options, byway_timeout timeout);
int byway_iput(byway_remote *remote, size_t offset, const void *data, size_t len,
               const byway_access_options *options, byway_request *request);

/* Fills `buffer` from a window. */
int byway_get(byway_remote *remote, size_t offset, void *buffer, size_t len,
              const byway_access_options *options, byway_timeout timeout);
int byway_iget(byway_remote *remote, size_t offset, void *buffer, size_t len,
               const byway_access_options *options, byway_request *request);

/* Combines the numbers in `len` bytes into a window, each atomically. It is complete when they may
 * be changed, and any old ones are here. A flush makes the result visible there. */
int byway_accumulate(byway_remote *remote, size_t offset, const void *operands, size_t len,
                     byway_type type, byway_op op, const byway_access_options *options,
                     byway_timeout timeout);
int byway_iaccumulate(byway_remote *remote, size_t offset, const void *operands, size_t len,
                      byway_type type, byway_op op, const byway_access_options *options,
                      byway_request *request);

/* Combines one number into a window, by an operation that has no scalar, and gives the old one. */
int byway_fetch_op(byway_remote *remote, size_t offset, byway_type type, byway_op op,
                   const void *operand, void *old, byway_timeout timeout);

/* Replaces one number if it has the bits of `expected`, and gives the old one. */
int byway_compare_swap(byway_remote *remote, size_t offset, byway_type type, const void *expected,
                       const void *desired, void *old, byway_timeout timeout);

/* Returns when every earlier operation on a peer's windows is complete, here and there. It fails if
 * a connection has ended with some in doubt. Their requests still have their outcomes. */
int byway_flush(byway_endpoint *endpoint, byway_peer peer, byway_timeout timeout);

/* ---- Paged transfers ----
 *
 * One operation moves any list of pages between windows here and windows at one peer. It is checked
 * in full before anything moves, and is complete when the bytes are visible at their target. */

/* How a window is divided: page i is the blocks of `page`, from offset + i * stride. */
typedef struct byway_paging {
    size_t offset;
    size_t stride;
    byway_layout page;
} byway_paging;

/* Initialises a byway_paging of pages that lie side by side. */
#define BYWAY_PAGING(page_len) {0, (page_len), {(page_len), 0, {{0, 0}, {0, 0}, {0, 0}}}}

typedef struct byway_range {
    size_t local_offset;
    size_t remote_offset;
    size_t len;
} byway_range;

/* A list that pairs pages here with pages there, with neighbours merged. It names no window and no
 * endpoint, and any number of transfers and threads may use it at once. */
typedef struct byway_pages byway_pages;

/* Pairs page local_indices[n] with page remote_indices[n]. Both arrays have `count` integers of
 * `index_type`, which has 32 or 64 bits. The two kinds of page must hold as many bytes. A transfer
 * refuses a list that would write one page twice. */
int byway_pages_by_index(const byway_paging *local, const void *local_indices,
                         const byway_paging *remote, const void *remote_indices, size_t count,
                         byway_type index_type, byway_pages **pages);

/* Pairs ranges of any lengths. Where two that are written overlap, each byte comes from either. */
int byway_pages_by_range(const byway_range *ranges, size_t count, byway_pages **pages);

/* The bytes in the list, or 0 for NULL. */
size_t byway_pages_len(const byway_pages *pages);

/* Frees a list. Transfers that have started with it run on. */
void byway_pages_free(byway_pages *pages);

/* The pages of one pair of windows, such as a layer's. */
typedef struct byway_part {
    byway_window *local;
    byway_remote *remote;
    const byway_pages *pages;
} byway_part;

/* An ordinary tagged message for the owner of the remote windows. It is sent only once every byte
 * is in place or no longer needed, and never after a failure or an abort. */
typedef struct byway_notification {
    uint64_t tag;
    const void *data;
    size_t len;
} byway_notification;

/* Moves the pages of one or more parts, whose remote windows have one owner. BYWAY_READ fills the
 * local pages, and BYWAY_WRITE the remote ones. `notification` may be NULL, and is copied.
 *
 * The timeout is the transfer's own, in both calls. byway_cancel aborts a request, and the `len` of
 * its status is the bytes of all parts. The windows and lists may be freed while it runs. */
int byway_transfer(int direction, const byway_part *parts, size_t count,
                   const byway_notification *notification, byway_timeout timeout);
int byway_itransfer(int direction, const byway_part *parts, size_t count,
                    const byway_notification *notification, byway_timeout timeout,
                    byway_request *request);

/* byway_itransfer, which waits for `after` in place of each local window's own, unless it is NULL. */
int byway_itransfer_after(int direction, const byway_part *parts, size_t count,
                          const byway_notification *notification, byway_stream after,
                          byway_timeout timeout, byway_request *request);

#ifdef __cplusplus
}
#endif

#endif
