// Failures, which travel as exceptions as far as `plugin.cpp`. NIXL gets only a status, so the
// cause goes to standard error.

#pragma once

#include <byway.h>
#include <unistd.h>

#include <cstdio>
#include <stdexcept>
#include <string>

#include "nixl.h"

struct Failure : std::runtime_error {
    Failure(nixl::Status status, const std::string &cause) : runtime_error(cause), status(status) {}

    nixl::Status status;
};

inline void report(const char *cause) noexcept {
    std::fprintf(stderr, "byway[%d] NIXL back end: %s\n", getpid(), cause);
}

inline nixl::Status status_of(int result) {
    if (byway_means_peer_gone(result)) return nixl::Status::disconnected;
    switch (result) {
        case BYWAY_OK:
            return nixl::Status::done;
        case BYWAY_PENDING:
            return nixl::Status::in_progress;
        case BYWAY_ERR_CANCELLED:
        case BYWAY_ERR_ABORTED:
            return nixl::Status::cancelled;
        case BYWAY_ERR_BAD_KEY:
        case BYWAY_ERR_REVOKED:
            return nixl::Status::not_found;
        case BYWAY_ERR_INVALID:
        case BYWAY_ERR_OUTSIDE_WINDOW:
            return nixl::Status::invalid;
        default:
            return nixl::Status::failed;
    }
}

// Throws if the call of Byway's that gave `result` has failed.
inline void require(int result) {
    if (result < 0) throw Failure(status_of(result), byway_last_error());
}

// Does some work, which gives a status. If it throws instead, this reports why and gives one.
template <typename Work>
nixl::Status attempt(Work &&work) noexcept {
    try {
        return work();
    } catch (const Failure &failure) {
        report(failure.what());
        return failure.status;
    } catch (const std::exception &error) {
        report(error.what());
        return nixl::Status::failed;
    }
}
