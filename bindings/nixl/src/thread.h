// The plug-in's own threads.

#pragma once

#include <pthread.h>
#include <signal.h>

#include <thread>

// Starts a thread that takes none of the program's signals.
template <typename Work>
std::thread start_thread(const char *name, Work work) {
    struct SignalsBlocked {
        SignalsBlocked() {
            sigset_t all;
            sigfillset(&all);
            pthread_sigmask(SIG_BLOCK, &all, &before);
        }
        ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }

        sigset_t before;
    } blocked;
    return std::thread([name, work] {
        pthread_setname_np(pthread_self(), name);
        work();
    });
}
