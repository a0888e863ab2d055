#include "indexer/hopper/instances.cuh"

template struct kvsieve::hopper::Kernels<kvsieve::Fp8Key, 32>;
