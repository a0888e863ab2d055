#include "indexer/hopper/instances.cuh"

template struct kvsieve::hopper::Kernels<kvsieve::KeyFormat::kFp8, 32>;
