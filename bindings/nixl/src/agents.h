// NIXL's agents as Byway's peers, and the notifications between them. Any thread may call.

#pragma once

#include <byway.h>

#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "nixl.h"

class Agents {
public:
    // A notification is a message with this tag.
    static constexpr std::uint64_t tag = 0;

    Agents(byway_endpoint *endpoint, const std::string &own_name);

    std::string own_address() const;
    void load(const std::string &name, const std::string &address);
    void unload(const std::string &name);

    // Makes an agent a peer. If its last connection has failed, the next use tries another.
    byway_peer add_peer(const std::string &name);

    // The message that carries a notification of ours.
    std::string message_for(const std::string &text) const { return signature + text; }
    void notify(const std::string &name, const std::string &text);
    void take_notifications(nixl::Notifications &);

private:
    struct Agent {
        std::string address;
        std::optional<byway_peer> peer;
        // A notification has failed, and none has found a connection since.
        bool is_lost = false;
    };

    // These are called with `lock` held.
    Agent &find(const std::string &name);
    byway_peer add_peer(Agent &);

    byway_endpoint *const endpoint;
    // The length of our name, and the name. The receiver may never have loaded our metadata.
    std::string signature;

    std::mutex lock;
    std::unordered_map<std::string, Agent> loaded;
    // The peers of agents that were unloaded. One connection serves both directions, and such an
    // agent may still be using our memory, so its peer is removed only once it has gone.
    std::unordered_set<byway_peer> unloaded;
};
