#include "parts.h"

#include <unordered_map>
#include <utility>

#include "failure.h"

namespace {

using Regions = std::pair<nixl::RegionId, nixl::RegionId>;

struct HashOfRegions {
    std::size_t operator()(Regions regions) const noexcept {
        return std::size_t(regions.first) * 0x9e3779b97f4a7c15 + std::size_t(regions.second);
    }
};

struct Group {
    Regions regions;
    std::uintptr_t our_start;
    std::uintptr_t their_start;
    std::vector<byway_range> ranges;
};

}  // namespace

std::vector<Part> parts_of(const nixl::List &ours, const nixl::List &theirs,
                           const std::function<std::uintptr_t(nixl::RegionId)> &start_of) {
    const auto &here = ours.descriptors, &there = theirs.descriptors;
    const std::size_t count = here.size();
    if (count == 0 || count != there.size()) {
        throw Failure(nixl::Status::invalid, "a transfer needs two lists of one length");
    }

    std::vector<Group> groups;
    std::unordered_map<Regions, std::size_t, HashOfRegions> places;
    // Descriptors mostly come layer by layer, so each run with the same regions is one step.
    for (std::size_t first = 0, end; first < count; first = end) {
        const Regions regions(here[first].region, there[first].region);
        end = first + 1;
        while (end < count && Regions(here[end].region, there[end].region) == regions) ++end;

        const auto [place, is_new] = places.try_emplace(regions, groups.size());
        if (is_new) {
            groups.push_back({regions, start_of(regions.first), start_of(regions.second), {}});
            groups.back().ranges.reserve(end - first);
        }
        Group &group = groups[place->second];
        // NIXL has matched the lengths, and Byway checks each range against its windows.
        for (std::size_t i = first; i < end; ++i) {
            group.ranges.push_back({here[i].address - group.our_start,
                                    there[i].address - group.their_start, here[i].length});
        }
    }

    std::vector<Part> parts;
    parts.reserve(groups.size());
    for (const Group &group : groups) {
        byway_pages *pages;
        require(byway_pages_by_range(group.ranges.data(), group.ranges.size(), &pages));
        parts.push_back({group.regions.first, group.regions.second, {pages, byway_pages_free}});
    }
    return parts;
}
