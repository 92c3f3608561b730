/* What the cases stand on: endpoints opened through libfabric's own calls, and checks. */
#define _GNU_SOURCE
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#define API FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)
#define CONTEXT(n) ((void *)(uintptr_t)(n))
#define EQ(found, expected) check((long)(found), (long)(expected), #found, __FILE__, __LINE__)
#define OK(call) EQ(call, 0)
#define TRUE(condition) EQ(!!(condition), 1)

/* The program runs the case that its argument names. */
#define CASE(name) void case_##name(void)

enum { NAME_LEN = 64, LONG = 1 << 20 };

/* How a side differs from the usual. */
struct wish {
    uint64_t caps, tx_flags, bind_flags, counted;
    enum fi_threading threading;
    enum fi_av_type av_type;
    enum fi_cq_format format;
};

/* An endpoint with a domain of its own. While a case drives one, its progress thread serves the other. */
struct side {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_cntr *counter;
    struct fid_ep *ep;
    char name[NAME_LEN];
    fi_addr_t peer;
};

/* The two that `pair` opens, and that are closed when the case returns. */
extern struct side a, b;

void check(long found, long expected, const char *what, const char *file, int line);
struct fi_info *hints(void);
struct side open_unbound(struct wish);
struct side open_side(struct wish);
void close_side(struct side *);
void pair(struct wish);
/* The same bytes for the same length. */
unsigned char *noise(size_t len);
bool is_noise(const void *bytes, size_t len);

/* The next entry, which must be a success with this context and these flags. */
struct fi_cq_tagged_entry success(struct side *, uintptr_t context, uint64_t flags);
/* The next entry, which must be a failure with this context and this number. */
struct fi_cq_err_entry failure(struct side *, uintptr_t context, int error);
/* Checks that no entry comes for a moment. */
void silence(struct side *);
/* Returns when all that `from` has sent is at `to`. */
void settle(struct side *from, struct side *to);
struct fid_mr *expose(struct side *, void *bytes, size_t len, uint64_t access, uint64_t key);
ssize_t tsendmsg(struct side *, const void *bytes, size_t len, uint64_t tag, uintptr_t context,
                 uint64_t flags);
ssize_t trecvmsg(struct side *, void *bytes, size_t len, uint64_t tag, uintptr_t context,
                 uint64_t flags);

#define TSEND (FI_TAGGED | FI_SEND)
#define TRECV (FI_TAGGED | FI_RECV)
#define REMOTE (FI_REMOTE_READ | FI_REMOTE_WRITE)
