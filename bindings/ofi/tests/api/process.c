/* What a program may do with its signals and streams, once it has endpoints. */
#include "rig.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>

CASE(a_signal_that_the_program_blocks_later_waits_for_it) {
    pair((struct wish){0});
    settle(&a, &b);
    sigset_t set;
    int taken;
    sigemptyset(&set), sigaddset(&set, SIGTERM);
    OK(sigprocmask(SIG_BLOCK, &set, NULL) | kill(getpid(), SIGTERM));
    usleep(100000);
    TRUE(sigwait(&set, &taken) == 0 && taken == SIGTERM);
}

CASE(closed_streams_stay_closed_so_that_what_is_printed_goes_nowhere) {
    pair((struct wish){0});
    int saved = dup(2), open_ones = 0;
    for (int stream = 0; stream < 3; stream++) close(stream);
    settle(&a, &b), settle(&b, &a);
    struct side late = open_side((struct wish){0});
    for (int stream = 0; stream < 3; stream++) open_ones += write(stream, "stray", 5) != -1;
    usleep(100000);
    for (int stream = 0; stream < 3; stream++) open_ones += fcntl(stream, F_GETFD) != -1;
    dup2(saved, 2);
    EQ(open_ones, 0);
    settle(&a, &b), close_side(&late);
}

CASE(logging_to_a_pipe_that_nobody_reads_kills_nobody) {
    int ends[2];
    OK(pipe(ends) | close(ends[0]) | setenv("BYWAY_LOG", "debug", 1));
    TRUE(dup2(ends[1], 2) == 2 && signal(SIGPIPE, SIG_DFL) != SIG_ERR);
    pair((struct wish){0});
    settle(&a, &b);
}

/* The TCP sockets that this process listens on. */
static int count_ports(void) {
    int count = 0;
    for (int fd = 0; fd < 1024; fd++) {
        int listens = 0, protocol = 0;
        getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
        getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol});
        count += listens && protocol == IPPROTO_TCP;
    }
    return count;
}

CASE(no_port_is_opened_if_the_launcher_says_that_every_rank_is_local) {
    OK(unsetenv("BYWAY_LISTEN") | setenv("PMI_SIZE", "2", 1) | setenv("MPI_LOCALNRANKS", "2", 1));
    a = open_side((struct wish){0});
    EQ(count_ports(), 0);
    OK(setenv("BYWAY_LISTEN", "127.0.0.1", 1));
    b = open_side((struct wish){0});
    EQ(count_ports(), 1);
}
