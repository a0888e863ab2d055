// The one reading of a cache argument.
#pragma once

#include "common/checks.h"
#include "common/paged_cache.h"

namespace kvsieve {

// Accepts the shapes that kvsieve/cache.h lists.
PagedCache check_cache(Argument cache);

}  // namespace kvsieve
