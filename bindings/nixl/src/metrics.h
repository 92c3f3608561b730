// An endpoint's telemetry as a file for node_exporter's textfile collector, while this object lives.

#pragma once

#include <byway.h>

#include <chrono>
#include <fstream>
#include <future>
#include <memory>
#include <random>

#include "failure.h"
#include "thread.h"

class MetricsFile {
public:
    // Workers in several containers may share the folder, and so the name is not a process's id.
    MetricsFile(byway_endpoint *endpoint, const std::string &folder)
        : endpoint(endpoint),
          path(folder + "/byway-" + std::to_string(std::random_device()()) + ".prom") {
        write();
        writer = start_thread("byway-metrics", [this, stopped = stop.get_future().share()] {
            while (stopped.wait_for(std::chrono::seconds(2)) == std::future_status::timeout) {
                attempt([this] { return write(); });
            }
        });
    }

    ~MetricsFile() {
        stop.set_value();
        writer.join();
        std::remove(path.c_str());
    }

private:
    nixl::Status write() const {
        char *text;
        require(byway_telemetry(endpoint, &text));
        const std::unique_ptr<char, void (*)(void *)> owner(text, std::free);
        const std::string draft = path + ".new";
        std::ofstream file(draft);
        file << text;
        file.close();
        if (file && std::rename(draft.c_str(), path.c_str()) == 0) return nixl::Status::done;
        const int cause = errno;
        std::remove(draft.c_str());
        throw std::system_error(cause, std::generic_category(),
                                "NIXL_BYWAY_METRICS_DIR: cannot write " + path);
    }

    byway_endpoint *const endpoint;
    const std::string path;
    std::promise<void> stop;
    std::thread writer;
};
