// NIXL's two lists of descriptors, as the parts of one Byway transfer.

#pragma once

#include <byway.h>

#include <functional>
#include <memory>
#include <vector>

#include "nixl.h"

// All that a transfer moves between one region here and one there.
struct Part {
    nixl::RegionId ours;
    nixl::RegionId theirs;
    std::unique_ptr<byway_pages, void (*)(byway_pages *)> pages;
};

// Gives at least one part. `start_of` tells where a region starts.
std::vector<Part> parts_of(const nixl::List &ours, const nixl::List &theirs,
                           const std::function<std::uintptr_t(nixl::RegionId)> &start_of);
