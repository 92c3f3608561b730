/* Two ranks pass a counter back and forth, as in ping_pong.rs.
 *
 * Usage: byway run -n 2 -- ping_pong */
#include <byway.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { BALL = 1, ROUNDS = 10000 };

static void check(int result) {
    if (result != BYWAY_OK) {
        fprintf(stderr, "%s\n", byway_last_error());
        exit(1);
    }
}

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

int main(void) {
    byway_endpoint *endpoint;
    byway_group *world;
    byway_peer other;
    check(byway_join(NULL, &endpoint, &world));
    if (byway_size(world) != 2) {
        fprintf(stderr, "run this with `byway run -n 2 --`\n");
        return 2;
    }
    int serves = byway_rank(world) == 0;
    check(byway_member(world, serves, &other));

    check(byway_barrier(world, BYWAY_FOREVER));
    long start = nanoseconds(), ball = 0;
    for (long n = 0; n < ROUNDS; n++) {
        if (serves) {
            check(byway_send(endpoint, other, BALL, &ball, sizeof ball, BYWAY_FOREVER));
            check(byway_recv(endpoint, other, BALL, &ball, sizeof ball, NULL, BYWAY_FOREVER));
        } else {
            check(byway_recv(endpoint, other, BALL, &ball, sizeof ball, NULL, BYWAY_FOREVER));
            ball++;
            check(byway_send(endpoint, other, BALL, &ball, sizeof ball, BYWAY_FOREVER));
        }
    }
    if (serves) {
        long each = (nanoseconds() - start) / ROUNDS;
        char *over;
        check(byway_transports_to(endpoint, other, &over, BYWAY_FOREVER));
        printf("the ball came back %ld times over %s, in %ldns each\n", ball, over, each);
        free(over);
    }
    check(byway_close(endpoint));
}
