#include "indexer/hopper/instances.cuh"

template struct kvsieve::hopper::Kernels<128>;
