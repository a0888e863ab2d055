# The files that only a build with CUDA has. Every other .cpp file under src/ is found by itself.

# Host code that needs the CUDA runtime or a kernel.
set(runtime_sources
    src/attention/gpu/dispatch.cpp
    src/cuda/context.cpp
    src/cuda/fault_mapping.cpp
    src/cuda/runtime.cpp
    src/indexer/hopper/dispatch.cpp
    src/swap/gpu/mapping.cpp)

# For sm_80 and later.
set(portable_sources
    src/attention/gpu/merge.cu
    src/attention/gqa/gpu.cu
    src/attention/portable/attention.cu
    src/cache/gather_keys_gpu.cu
    src/cache/gather_tokens_gpu.cu
    src/cache/read_pages_gpu.cu
    src/cache/store_keys_gpu.cu
    src/cache/store_tokens_gpu.cu
    src/cuda/counters.cu
    src/cuda/tensor_map.cu
    src/distributed/gpu/merge_candidates.cu
    src/indexer/blocks/portable.cu
    src/indexer/blocks/select.cu
    src/indexer/candidates/gpu.cu
    src/indexer/candidates/select.cu
    src/indexer/few_heads/gpu.cu
    src/indexer/keep/gpu.cu
    src/indexer/pools/gpu.cu
    src/indexer/pools/select.cu
    src/indexer/prefix_order/gpu.cu
    src/indexer/gpu/workspace.cu
    src/indexer/grouped/select.cu
    src/indexer/portable/dispatch.cu
    src/indexer/portable/unscaled.cu
    src/prepare/gpu.cu
    src/prepare/heads/gpu.cu
    src/prepare/latents/gpu.cu
    src/prepare/mla/gpu.cu
    src/prepare/window/gpu.cu
    src/swap/gpu/copy.cu
    src/swap/gpu/plan.cu
    src/swap/gpu/tables.cu
    src/topk/gpu/dispatch.cu)

# For sm_90a alone.
set(hopper_sources
    src/attention/gqa/by_block/kernels.cu
    src/attention/hopper/clustered.cu
    src/attention/hopper/narrow/queries_16.cu
    src/attention/hopper/narrow/queries_32.cu
    src/attention/hopper/narrow/queries_64.cu
    src/attention/hopper/sliced.cu
    src/attention/hopper/unions/make.cu
    src/attention/hopper/unions/sample.cu
    src/attention/hopper/unpack.cu
    src/attention/hopper/wide.cu
    src/indexer/blocks/hopper.cu
    src/indexer/hopper/fp4_heads_128.cu
    src/indexer/hopper/fp4_heads_32.cu
    src/indexer/hopper/fp4_heads_64.cu
    src/indexer/hopper/fp8_heads_128.cu
    src/indexer/hopper/fp8_heads_32.cu
    src/indexer/hopper/fp8_heads_64.cu
    src/indexer/hopper/key_source.cu)
