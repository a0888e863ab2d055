// The whole C++ API.
#pragma once

// IWYU pragma: begin_exports
#include "kvsieve/attention.h"
#include "kvsieve/cache.h"
#include "kvsieve/context.h"
#include "kvsieve/distributed.h"
#include "kvsieve/errors.h"
#include "kvsieve/gqa.h"
#include "kvsieve/indexer.h"
#include "kvsieve/info.h"
#include "kvsieve/limits.h"
#include "kvsieve/mla_cache.h"
#include "kvsieve/prefix.h"
#include "kvsieve/prepare.h"
#include "kvsieve/route.h"
#include "kvsieve/swap.h"
#include "kvsieve/tensor.h"
#include "kvsieve/topk.h"
// IWYU pragma: end_exports
