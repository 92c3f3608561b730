/* The rounds of examples/message_cost.rs from C, for callgrind to count. */
#include <byway.h>
#include <stdio.h>

enum { BALL = 1, ROUNDS = 50000 };

static byway_endpoint *endpoints[2];
static byway_peer peers[2];

__attribute__((noinline)) static long counted_rounds(void) {
    long ball = 0;
    for (int n = 0; n < ROUNDS; n++) {
#pragma GCC unroll 2
        for (int from = 0; from < 2; from++) {
            ball++;
            if (byway_send(endpoints[from], peers[from], BALL, &ball, sizeof ball, BYWAY_FOREVER) ||
                byway_recv(endpoints[!from], peers[!from], BALL, &ball, sizeof ball, NULL, BYWAY_FOREVER))
                return -1;
        }
    }
    return ball;
}

int main(void) {
    byway_address address;
    int failed = byway_open(NULL, &endpoints[0]) || byway_open(NULL, &endpoints[1]);
    for (int n = 0; n < 2; n++)
        failed = failed || byway_get_address(endpoints[!n], &address) ||
                 byway_add_peer(endpoints[n], &address, sizeof address, &peers[n]);
    for (int n = 0; n < 2; n++)
        failed = failed || byway_transports_to(endpoints[n], peers[n], NULL, BYWAY_FOREVER);
    if (failed || counted_rounds() != 2 * ROUNDS) return fprintf(stderr, "%s\n", byway_last_error()), 1;
    return byway_close(endpoints[0]) || byway_close(endpoints[1]);
}
