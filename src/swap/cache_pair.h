// The one reading of two caches between which tokens are copied.
#pragma once

#include "base/checks.h"
#include "swap/params.h"

namespace kvsieve {

// For a call that runs on `device`, which must be current. The result has the addresses that the device uses.
CachePair check_cache_pair(Argument to, Argument from, std::optional<MlaCacheFormat> format, Device device);

}  // namespace kvsieve
