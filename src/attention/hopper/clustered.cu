// The clustered attention kernel: a small sparse batch in one launch, with a cluster for each 8 or 16 heads of a row.
#include "attention/gpu/run.cuh"
#include "attention/hopper/clustered/multiplier.cuh"
#include "attention/hopper/clustered/storage.cuh"
#include "attention/hopper/clustered/summer.cuh"
#include "attention/hopper/clustered/weigher.cuh"
#include "attention/hopper/jobs.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/cluster.cuh"

namespace kvsieve::hopper::clustered {
namespace {

using gpu::SparseLaunch;

template <class Shared>
__device__ void load_tiles(Shared& storage, const SparseLaunch& params, const gpu::WorkItem& item) {
  const WarpRows rows;
  const KeyRuns none{};
  gpu::wait_for_earlier_kernels();
  KeyFeed<SparseLaunch> feed(params, none, item, rows, item.first_key);
  const auto in_bulk = [] { return true; };  // which is sooner here, even if other clusters read the same keys
  typename Shared::Cursor cursor;
  for_tiles(item, cursor, [&](int position) {
    const KeyRows source = feed.take(position);
    typename Shared::Stage& stage = storage.stages[cursor.stage];
    stage.read.wait(cursor.parity ^ 1);
    source.start_loading(storage.tiles[cursor.stage], rows, none, in_bulk, stage.landed, stage.seen);
  });
  gpu::Cluster::wait();
  ptx::commit_copies();
  ptx::wait_copies<0>();  // a thread must not exit with copies in flight
}

template <class Shared>
__device__ void attend(Shared& storage, const SparseLaunch& params, const gpu::WorkItem& item, int worker) {
  Multiplier<Shared> multiplier(storage, worker);
  Weigher<Shared> weigher(storage, worker);
  multiplier.load_queries(params, item);
  gpu::Cluster::wait();  // the other blocks' barriers are ready

  typename Shared::Sums sums = {};
  typename Shared::Cursor cursor;
  for_tiles(item, cursor, [&](int) {
    typename Shared::Stage& stage = storage.stages[cursor.stage];
    typename Shared::Keys& tile = storage.tiles[cursor.stage];
    stage.landed.wait(cursor.parity);
    const std::uint64_t seen = stage.seen.bits();
    if (__any_sync(Warp::kAll, seen != 0)) {
      multiplier.multiply(tile);
      weigher.load_scales(tile);
      sync_workers();  // the logits are written, and the last weights read
      SegmentValues<Shared> values(tile, worker);
      weigher.weigh(seen, params.scale_log2);
      values.finish_widening();
      sync_workers();  // the weights are written, and the logits read
      stage.read.arrive();
      values.add_to(sums, storage);
    } else {
      stage.read.arrive();
    }
  });

  const Join<Shared::kTileQueries> join(storage.join, params, item);
#pragma unroll
  for (int octet = 0; octet < Shared::kOctets; ++octet)
    join.send_total(8 * octet + worker, Warp::lane(), weigher.total(octet));
  weigher.write_units();
  sync_workers();
  send_sums(join, sums, storage, worker);
  join.find_shares((Warp::lane() / 16 * 8 + worker) % Shared::kTileQueries, [] { sync_workers(); });
  write_results<Shared>(join, worker);
}

template <class Shared>
__global__ void __launch_bounds__(Shared::kThreads, 1) clustered_kernel(const __grid_constant__ SparseLaunch params) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  auto& storage = gpu::dynamic_shared<Shared>();
  const int warp = Warp::uniform_index();
  const int cluster = params.pieces.quotient(blockIdx.x);
  const int row = params.query_tiles.quotient(cluster);
  gpu::WorkItem item = gpu::sparse_item<Shared::kTileQueries>(params, row, cluster - row * params.query_tiles,
                                                              blockIdx.x - cluster * params.pieces);
  if (threadIdx.x == 0) {
    storage.init(item.piece, params.pieces);
    ptx::fence_barrier_init();
  }
  __syncthreads();
  gpu::Cluster::arrive();
  gpu::touch_parameters(params);
  if (params.lists[0].counts.data != nullptr || params.lists[1].counts.data != nullptr) {
    gpu::wait_for_earlier_kernels();
    gpu::warm_slots(params.lists[0], row, static_cast<int>(threadIdx.x));
  }
  gpu::give_keys<Shared::kTileKeys>(params, item);
  if (warp >= kWorkers) {
    ptx::lower_registers<40>();
    load_tiles(storage, params, item);
  } else {
    ptx::raise_registers<232>();
    attend(storage, params, item, warp);
  }
}

}  // namespace
}  // namespace kvsieve::hopper::clustered

namespace kvsieve::gpu {

void launch_clustered(const DeviceFacts& device, const SparseLaunch& params, const AttentionStep& step, void* stream) {
  using namespace hopper::clustered;
  with_half_and_format(params, [&]<class Half, HopperToken Format>(Half, Format) {
    const auto launch = [&]<AttentionKernel kWhich>() {
      using Shared = Storage<Half, Format, tile_of(kWhich).queries>;
      launch_attention<kWhich, clustered_kernel<Shared>, Shared>(device, step, stream, params);
    };
    if (step.kernel == AttentionKernel::kClustered8) return launch.template operator()<AttentionKernel::kClustered8>();
    launch.template operator()<AttentionKernel::kClustered16>();
  });
}

// Every variant takes a whole SM.
int resident_attention_clusters(int blocks) {
  using Shared = hopper::clustered::Storage<__nv_bfloat16, HalfToken, 16>;
  return resident_clusters<hopper::clustered::clustered_kernel<Shared>, sizeof(Shared)>(current_device_facts(), blocks,
                                                                                        Shared::kThreads);
}

}  // namespace kvsieve::gpu
