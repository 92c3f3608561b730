#include "rig.h"

#include <dirent.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>

static struct {
    const char *name;
    void (*run)(void);
} known[128];
static size_t known_count;

Side near, far;

void enrol(const char *name, void (*run)(void)) {
    known[known_count].name = name;
    known[known_count++].run = run;
}

void check(int is_true, const char *test, const char *file, int line) {
    if (!is_true) {
        fprintf(stderr, "%s:%d: %s is false\n", file, line, test);
        _exit(1);
    }
}

void gives(int expected, int result, const char *text, const char *call, const char *file, int line) {
    if (result != expected || !strstr(byway_last_error(), text)) {
        fprintf(stderr, "%s:%d: %s gave %s (%s), not %s (%s)\n", file, line, call,
                byway_result_name(result), byway_last_error(), byway_result_name(expected), text);
        _exit(1);
    }
}

static byway_address address_of(byway_endpoint *endpoint) {
    byway_address address;
    OK(byway_get_address(endpoint, &address));
    return address;
}

static void introduce(Side *side, byway_address address) {
    OK(byway_add_peer(side->endpoint, &address, sizeof address, &side->peer));
}

void open_pair(uint64_t flags) {
    OK(byway_open(OPTIONS(byway_options, .flags = flags), &near.endpoint));
    OK(byway_open(OPTIONS(byway_options, .flags = flags), &far.endpoint));
    introduce(&near, address_of(far.endpoint));
    introduce(&far, address_of(near.endpoint));
}

/* Once the pointers are gone, whatever has not been freed counts as a leak. */
void close_pair(void) {
    OK(byway_close(near.endpoint));
    OK(byway_close(far.endpoint));
    near.endpoint = far.endpoint = NULL;
}

static void swap_addresses(Side *side, int socket) {
    byway_address address = address_of(side->endpoint);
    CHECK(write(socket, &address, sizeof address) == sizeof address);
    CHECK(recv(socket, &address, sizeof address, MSG_WAITALL) == sizeof address);
    introduce(side, address);
}

static pid_t spawn(const char *role, const posix_spawn_file_actions_t *actions) {
    pid_t process;
    char *arguments[] = {"api", (char *)role, NULL};
    CHECK(!posix_spawn(&process, "/proc/self/exe", actions, NULL, arguments, environ));
    return process;
}

pid_t start(const char *role, Side *side) {
    int sockets[2];
    posix_spawn_file_actions_t actions;
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets));
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, sockets[1], STDIN_FILENO);
    pid_t process = spawn(role, &actions);
    posix_spawn_file_actions_destroy(&actions);
    close(sockets[1]);
    swap_addresses(side, sockets[0]);
    close(sockets[0]);
    return process;
}

Side meet_parent(void) {
    Side side;
    OK(byway_open(NULL, &side.endpoint));
    swap_addresses(&side, STDIN_FILENO);
    return side;
}

static void set_variable(const char *name, const char *format, int number) {
    char text[32];
    snprintf(text, sizeof text, format, number);
    setenv(name, text, 1);
}

pid_t start_rank(const char *role, int rank, int size, int port) {
    set_variable("BYWAY_RANK", "%d", rank);
    set_variable("BYWAY_SIZE", "%d", size);
    set_variable("BYWAY_ROOT", "127.0.0.1:%d", port);
    set_variable("BYWAY_JOB_KEY", "the job of process %d", getpid());
    return spawn(role, NULL);
}

void finish(pid_t process) {
    int status;
    CHECK(waitpid(process, &status, 0) == process && status == 0);
}

void kill_and_reap(pid_t process) {
    CHECK(!kill(process, SIGKILL) && waitpid(process, NULL, 0) == process);
}

void stop(pid_t process) {
    CHECK(!kill(process, SIGSTOP) && waitpid(process, NULL, WUNTRACED) == process);
}

static uint8_t byte_at(size_t place, unsigned seed) {
    return (uint8_t)(place * 7 + (place >> 8) * 3 + (place >> 16) + seed);
}

uint8_t *pattern(size_t len, unsigned seed) {
    uint8_t *bytes = malloc(len);
    for (size_t n = 0; n < len; n++) bytes[n] = byte_at(n, seed);
    return bytes;
}

int has_pattern(const void *bytes, size_t len, unsigned seed) {
    uint8_t *expected = pattern(len, seed);
    int is_same = !memcmp(bytes, expected, len);
    free(expected);
    return is_same;
}

byway_key open_all(byway_window *window) {
    byway_key key;
    unsigned rights = BYWAY_READ | BYWAY_WRITE | BYWAY_ATOMIC;
    OK(byway_window_key(window, 0, byway_window_len(window), rights, &key));
    return key;
}

enum { KEY_TAG = 0x6b6579 };

void send_key(Side side, byway_window *window) {
    byway_key key = open_all(window);
    OK(byway_send_copy(side.endpoint, side.peer, KEY_TAG, key.bytes, key.len));
}

byway_remote *receive_key(Side side) {
    void *key;
    byway_status status;
    byway_remote *remote;
    OK(byway_recv_alloc(side.endpoint, side.peer, KEY_TAG, 0, 4096, &key, &status, FOREVER));
    OK(byway_attach(side.endpoint, key, status.len, &remote, FOREVER));
    free(key);
    return remote;
}

byway_event await_event(byway_endpoint *endpoint, int kind) {
    byway_event event;
    do OK(byway_next_event(endpoint, &event, PATIENTLY));
    while (event.kind != kind);
    return event;
}

int count_descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

int main(int count, char **arguments) {
    /* Neither a hang nor a failed case leaves a process behind. */
    alarm(100);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (size_t n = 0; count == 2 && n < known_count; n++) {
        if (!strcmp(known[n].name, arguments[1])) {
            known[n].run();
            return 0;
        }
    }
    return 2;
}
