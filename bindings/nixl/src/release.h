// Which NIXL has loaded us.

#pragma once

// Throws, with a message for the user, unless `nixl.h` describes the NIXL in this process.
void require_known_release();
