#include "indexer/hopper/instances.cuh"

template struct kvsieve::hopper::Kernels<kvsieve::Fp4Key, 32>;
