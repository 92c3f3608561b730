#include "agents.h"

#include <endian.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <string_view>

#include "failure.h"

namespace {

// Little-endian.
using NameLength = std::uint32_t;

// One call takes no more, so that a flood cannot keep its caller.
constexpr int most_notifications = 1 << 16;
constexpr std::size_t longest_notification = 1 << 30;

void add_notification(nixl::Notifications &list, std::string_view message) {
    NameLength length = 0;
    if (message.size() >= sizeof length) {
        std::memcpy(&length, message.data(), sizeof length);
        length = le32toh(length);
        message.remove_prefix(sizeof length);
    }
    if (length == 0 || length > message.size()) {
        return report("a message that names no agent was discarded");
    }
    list.emplace_back(message.substr(0, length), message.substr(length));
}

}  // namespace

Agents::Agents(byway_endpoint *endpoint, const std::string &own_name) : endpoint(endpoint) {
    const NameLength length = htole32(static_cast<NameLength>(own_name.size()));
    signature.assign(reinterpret_cast<const char *>(&length), sizeof length).append(own_name);
    load(own_name, own_address());
}

std::string Agents::own_address() const {
    byway_address address;
    require(byway_get_address(endpoint, &address));
    return {std::begin(address.bytes), std::end(address.bytes)};
}

void Agents::load(const std::string &name, const std::string &address) {
    if (address.size() != BYWAY_ADDRESS_LEN) {
        throw Failure(nixl::Status::invalid, "the metadata of agent " + name + " is damaged");
    }
    // NIXL forgets an agent without telling us if some of its metadata is refused.
    unload(name);
    const std::lock_guard guard(lock);
    loaded[name].address = address;
}

void Agents::unload(const std::string &name) {
    const std::lock_guard guard(lock);
    if (const auto agent = loaded.extract(name); agent && agent.mapped().peer) {
        unloaded.insert(*agent.mapped().peer);
    }
    for (auto peer = unloaded.begin(); peer != unloaded.end();) {
        if (byway_means_peer_gone(byway_transports_to(endpoint, *peer, nullptr, 0))) {
            // It is removed whatever the result, and its notifications are kept.
            byway_remove_peer(endpoint, *peer, 0);
            peer = unloaded.erase(peer);
        } else {
            ++peer;
        }
    }
}

Agents::Agent &Agents::find(const std::string &name) {
    const auto found = loaded.find(name);
    if (found == loaded.end()) {
        throw Failure(nixl::Status::not_found,
                      "no metadata with the connection details of agent " + name + " is loaded");
    }
    return found->second;
}

byway_peer Agents::add_peer(Agent &agent) {
    byway_peer peer;
    require(byway_add_peer(endpoint, agent.address.data(), agent.address.size(), &peer));
    unloaded.erase(peer);
    return agent.peer.emplace(peer);
}

byway_peer Agents::add_peer(const std::string &name) {
    const std::lock_guard guard(lock);
    return add_peer(find(name));
}

void Agents::notify(const std::string &name, const std::string &text) {
    const std::string message = message_for(text);
    const std::lock_guard guard(lock);
    Agent &agent = find(name);
    const byway_peer peer = agent.peer ? *agent.peer : add_peer(agent);
    // A send to a peer that is being connected would succeed, though the agent may be dead.
    int result = agent.is_lost ? byway_transports_to(endpoint, peer, nullptr, 0) : BYWAY_OK;
    if (result == BYWAY_PENDING) {
        throw Failure(nixl::Status::disconnected, "agent " + name + " has yet to be reached again");
    }
    if (result == BYWAY_OK) {
        result = byway_send_copy(endpoint, peer, tag, message.data(), message.size());
    }
    agent.is_lost = byway_means_peer_gone(result);
    if (!agent.is_lost) return require(result);
    const Failure loss(nixl::Status::disconnected, byway_last_error());
    // It may only have been out of reach, so start to connect for the next call.
    byway_transports_to(endpoint, add_peer(agent), nullptr, 0);
    throw loss;
}

void Agents::take_notifications(nixl::Notifications &list) {
    for (int taken = 0; taken < most_notifications; ++taken) {
        void *bytes;
        byway_status status;
        const int result = byway_recv_alloc(endpoint, BYWAY_ANY_PEER, tag, 0, longest_notification,
                                            &bytes, &status, 0);
        if (result == BYWAY_PENDING) return;
        // With an error, NIXL's Python API would lose the notifications that are in the list.
        if (result != BYWAY_OK) return report(byway_last_error());
        const std::unique_ptr<void, void (*)(void *)> owner(bytes, std::free);
        add_notification(list, {static_cast<const char *>(bytes), status.len});
    }
}
