/* What the cases share. Each case runs in a process of its own, as `api NAME`. */
#define _GNU_SOURCE
#include <byway.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

void enrol(const char *name, void (*run)(void));

/* The other process of a case, which `start` runs. */
#define ROLE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void enrol_##name(void) { enrol(#name, name); }            \
    static void name(void)
/* The harness finds the cases by this word, and runs each on every transport. */
#define CASE(name) ROLE(name)

#define CHECK(test) check(test, #test, __FILE__, __LINE__)
#define GIVES(result, call) gives(result, call, "", #call, __FILE__, __LINE__)
#define OK(call) GIVES(BYWAY_OK, call)
/* The call fails, with a message that has this text in it. */
#define FAILS(result, text, call) gives(result, call, text, #call, __FILE__, __LINE__)
#define INVALID(text, call) FAILS(BYWAY_ERR_INVALID, text, call)
void check(int is_true, const char *test, const char *file, int line);
void gives(int expected, int result, const char *text, const char *call, const char *file, int line);

#define FOREVER BYWAY_FOREVER
/* For what must not happen, and for what must. */
#define BRIEFLY BYWAY_MILLISECONDS(20)
#define PATIENTLY BYWAY_SECONDS(60)
/* A message that goes by rendezvous on any transport. */
#define LONG (4 << 20)
#define OPTIONS(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})
#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

/* An endpoint, and its name for the other. */
typedef struct {
    byway_endpoint *endpoint;
    byway_peer peer;
} Side;

/* Two endpoints of this process that know each other. */
extern Side near, far;
void open_pair(uint64_t flags);
void close_pair(void);

/* Starts a role in another process, and makes an endpoint its peer. The role calls `meet_parent`. */
pid_t start(const char *role, Side *side);
Side meet_parent(void);
/* Starts a role as one rank of a job. */
pid_t start_rank(const char *role, int rank, int size, int port);
/* Waits for a process, which must exit with 0. */
void finish(pid_t process);
void kill_and_reap(pid_t process);
/* Returns once every thread of the process has stopped. */
void stop(pid_t process);

/* New bytes that depend on their place and on a seed, and the test for them. */
uint8_t *pattern(size_t len, unsigned seed);
int has_pattern(const void *bytes, size_t len, unsigned seed);

/* Makes a key to the whole of a window with every right. */
byway_key open_all(byway_window *window);
/* The two ends of passing such a key to the peer, who attaches it. */
void send_key(Side side, byway_window *window);
byway_remote *receive_key(Side side);

/* Reads events up to the first of this kind. */
byway_event await_event(byway_endpoint *endpoint, int kind);
int count_descriptors(void);
