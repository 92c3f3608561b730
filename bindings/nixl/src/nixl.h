// The part of NIXL's binary interface that a back end meets, for the releases that `release.cpp`
// accepts. NIXL's packages have no headers for it, so the layouts are declared here under our own
// names. The order of every field and of every virtual function is NIXL's, and must stay as it is.

#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#if !_GLIBCXX_USE_CXX11_ABI || defined(_GLIBCXX_DEBUG)
#error "NIXL passes libstdc++'s containers in their ordinary C++11 layout"
#endif

namespace nixl {

enum class Status : int {
    in_progress = 1,
    done = 0,
    not_posted = -1,
    invalid = -2,
    failed = -3,
    not_found = -4,
    still_active = -7,
    unsupported = -9,
    // From a transfer, this makes NIXL drop the peer's metadata. Since 1.5 the program does that.
    disconnected = -10,
    cancelled = -11,
};

enum class Memory : int { dram, vram, block, object, file };
enum class Direction : int { read, write };

using Options = std::unordered_map<std::string, std::string>;
// Each is its sender's name and its text.
using Notifications = std::vector<std::pair<std::string, std::string>>;

// NIXL stores this in place of a pointer to a back end's metadata, and never follows it. Prepared
// lists outlive what it names, so we give numbers that are never reused, and look them up.
enum class RegionId : std::uintptr_t {};

// A back end's own record of a transfer, which NIXL never looks into.
struct Handle {};

// Memory to register, or a peer's registered memory with what its back end published about it.
struct Blob {
    std::uintptr_t address;
    std::size_t length;
    std::uint64_t device;
    std::string published;
};

struct Descriptor {
    std::uintptr_t address;
    std::size_t length;
    std::uint64_t device;
    RegionId region;
};

struct List {
    const void *virtual_table;
    Memory memory;
    std::vector<Descriptor> descriptors;
};

// Further fields follow in NIXL.
struct TransferOptions {
    std::string notification;
    bool has_notification;
};

struct Creation {
    std::string agent;
    std::string type;
    const Options *options;
    bool has_progress_thread;
    std::uint64_t progress_delay;
    int sync_mode;
    bool has_telemetry;
};

// NIXL reads these fields directly, and calls the functions by their places.
class Backend {
public:
    explicit Backend(const Creation &creation)
        : type(creation.type),
          options(creation.options ? *creation.options : Options()),
          agent(creation.agent),
          has_telemetry(creation.has_telemetry) {}

    virtual ~Backend() = default;
    virtual bool supports_remote() const = 0;
    virtual bool supports_local() const = 0;
    virtual bool supports_notifications() const = 0;
    virtual std::vector<Memory> supported_memory() const = 0;
    virtual Status register_memory(const Blob &, const Memory &, RegionId &) = 0;
    virtual Status deregister_memory(RegionId) = 0;
    virtual Status connect(const std::string &agent) = 0;
    virtual Status disconnect(const std::string &agent) = 0;
    virtual Status unload_region(RegionId) = 0;
    virtual Status prepare(const Direction &, const List &ours, const List &theirs,
                           const std::string &agent, Handle *&, const TransferOptions *) = 0;
    virtual Status post(const Direction &, const List &ours, const List &theirs,
                        const std::string &agent, Handle *&, const TransferOptions *) = 0;
    virtual Status check(Handle *) = 0;
    virtual Status release(Handle *) = 0;
    // Views are for GPU kernels that start transfers themselves.
    virtual Status prepare_remote_view(const void *, void *&, const void *) {
        return Status::unsupported;
    }
    virtual Status prepare_local_view(const void *, void *&, const void *) {
        return Status::unsupported;
    }
    virtual void release_view(void *) {}
    virtual Status publish_region(RegionId, std::string &) = 0;
    virtual Status publish_address(std::string &) = 0;
    virtual Status load_address(const std::string &agent, const std::string &address) = 0;
    virtual Status load_remote_region(const Blob &, const Memory &, const std::string &agent,
                                      RegionId &) = 0;
    virtual Status load_own_region(RegionId, RegionId &) = 0;
    virtual Status take_notifications(Notifications &) = 0;
    virtual Status notify(const std::string &agent, const std::string &text) = 0;
    virtual Status query_memory(const void *, void *) { return Status::unsupported; }
    virtual Status estimate_cost(const Direction &, const List &, const List &, const std::string &,
                                 Handle *const &, void *, void *, void *, const void *) {
        return Status::unsupported;
    }

protected:
    std::string type;
    Options options;
    // Always empty, so the size of an event, which differs between releases, does not matter.
    std::vector<std::byte> telemetry_events;
    std::mutex telemetry_lock;
    bool has_failed = false;
    const std::string agent;
    const bool has_telemetry;
};

// What `nixl_plugin_init` returns.
struct Plugin {
    int api_version;
    Backend *(*create)(const Creation *);
    void (*destroy)(Backend *);
    const char *(*name)();
    const char *(*version)();
    Options (*options)();
    std::vector<Memory> (*supported_memory)();
};

}  // namespace nixl
