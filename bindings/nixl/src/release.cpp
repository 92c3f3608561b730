// NIXL's plug-in API is at version 1 in every release, though the layout of a back end has changed,
// even between patch releases. No call gives the release either. But libnixl_common logs it as it
// loads, so it is among that library's constants, right after the words that introduce it. Whatever
// does not look like that is refused.

#include "release.h"

#include <link.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace {

// The Makefile lists the releases once, for this and for the tests that run on each.
constexpr std::string_view known = NIXL_RELEASES;

std::string_view release_in(std::string_view constants) {
    constexpr char label[] = "NIXL version: ";
    const auto at = constants.find(std::string_view(label, sizeof label));
    if (at == constants.npos) return {};
    const auto start = constants.find_first_not_of('\0', at + sizeof label);
    if (start == constants.npos || constants[start] < '0' || constants[start] > '9') return {};
    return constants.substr(start, constants.find('\0', start) - start);
}

int search_library(dl_phdr_info *library, std::size_t, void *found) {
    const std::string_view path = library->dlpi_name;
    if (path.substr(path.rfind('/') + 1).rfind("libnixl_common", 0) != 0) return 0;
    for (int i = 0; i < library->dlpi_phnum; ++i) {
        const auto &segment = library->dlpi_phdr[i];
        if (segment.p_type != PT_LOAD || (segment.p_flags & (PF_R | PF_W)) != PF_R) continue;
        const auto *bytes = reinterpret_cast<const char *>(library->dlpi_addr + segment.p_vaddr);
        const auto release = release_in({bytes, segment.p_filesz});
        if (!release.empty()) {
            *static_cast<std::string_view *>(found) = release;
            return 1;
        }
    }
    return 0;
}

}  // namespace

void require_known_release() {
    std::string_view found;
    dl_iterate_phdr(search_library, &found);
    const std::string release(found), list(known);
    if (!found.empty() && (' ' + list + ' ').find(' ' + release + ' ') != list.npos) return;
    throw std::runtime_error(
        (found.empty() ? "no libnixl_common in this process tells which NIXL this is"
                       : "this is NIXL " + release) +
        ", and the plug-in knows the layout of only these releases: " + list +
        ". Install one of them, or a newer Byway");
}
