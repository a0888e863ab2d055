// The first step: a worker multiplies 16 keys with the queries, over half of their values.
#pragma once

#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/gpu/places.cuh"
#include "attention/hopper/clustered/storage.cuh"
#include "cuda/launch.cuh"

namespace kvsieve::hopper::clustered {

template <class Shared>
class Multiplier {
  using Half = typename Shared::Half;
  using Format = typename Shared::Format;
  using Logits = Product<Shared::kOctets>;
  static constexpr int kSegments = kWorkers / 2;
  static constexpr int kRopeSteps = Format::kRopeValues / 16 / 2;

 public:
  __device__ Multiplier(Shared& storage, int worker) : storage_(storage), worker_(worker) {}

  // By all workers. A lane takes 16 values of a query.
  __device__ void load_queries(const gpu::SparseLaunch& params, const gpu::WorkItem& item) {
    uint4 chunks[Shared::kOctets][3] = {};
    gpu::wait_for_earlier_kernels();
#pragma unroll
    for (int i = 0; i < Shared::kOctets; ++i) {
      const auto vector = [&](const Vectors<const std::uint16_t>& vectors) {
        return reinterpret_cast<const uint4*>(query_vector(params, vectors, item, 8 * i + worker_));
      };
      if (const uint4* latent = vector(params.queries.latent); latent != nullptr) {
        chunks[i][0] = latent[2 * Warp::lane()];
        chunks[i][1] = latent[2 * Warp::lane() + 1];
      }
      if (const uint4* rope = vector(params.queries.rope); rope != nullptr) chunks[i][2] = rope[Warp::lane() % 8];
    }
#pragma unroll
    for (int i = 0; i < Shared::kOctets; ++i) {
      if constexpr (Format::kIsPacked) {
        const int segment = Warp::lane() / 4;
        gpu::QueryUnit unit;
        for (const uint4& chunk : {chunks[i][0], chunks[i][1]}) {
          for (const std::uint32_t pair : {chunk.x, chunk.y, chunk.z, chunk.w}) unit.include(pair);
        }
#pragma unroll
        for (int distance = 1; distance < 4 * Shared::kSegmentsPerScale; distance *= 2) unit.include_lane(distance);
        storage_.query_units[segment / Shared::kSegmentsPerScale][8 * i + worker_] = unit.choose();
        if (!Shared::is_plain(segment)) unit.convert(chunks[i][0], chunks[i][1]);
      }
      auto* row = reinterpret_cast<uint4*>(storage_.queries.rows[8 * i + worker_]);
      row[2 * Warp::lane()] = chunks[i][0];
      row[2 * Warp::lane() + 1] = chunks[i][1];
      if (Warp::lane() < 8) row[Format::kLatentValues / 8 + Warp::lane()] = chunks[i][2];
    }
    sync_workers();  // they are written
#pragma unroll
    for (int i = 0; i < 4 * kSegments; ++i)
      queries_[i] = Logits::load_heads(storage_.queries.rows, half() * Format::kLatentValues + 32 * i);
#pragma unroll
    for (int i = 0; i < kRopeSteps; ++i)
      rope_queries_[i] = Logits::load_heads(storage_.queries.rows, 2 * first_rope_value(i));
    sync_workers();  // and read, so that the logits may take their place
  }

  __device__ void multiply(typename Shared::Keys& tile) const {
    const int first_key = worker_ % 4 * 16;
    Logits logits = {};
    Logits parts[kSegments] = {};
#pragma unroll
    for (int i = 0; i < kRopeSteps; ++i)
      logits.template add<Half>(plain_square<false>(tile, first_key, first_rope_value(i)), rope_queries_[i]);
#pragma unroll
    for (int own = 0; own < kSegments; ++own) {
      const int segment = half() * kSegments + own;
      const uint4* queries = queries_ + 4 * own;
      if (!Format::kIsPacked || (own == kSegments - 1 && Shared::is_plain(segment))) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          (Format::kIsPacked || own == 0 ? logits : parts[own])
              .template add<Half>(plain_square<false>(tile, first_key, segment * kPanelValues + 16 * i), queries[i]);
        }
      } else if constexpr (Format::kIsPacked) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint4 bytes = tile.square(segment * kPanelValues + 32 * i, first_key);
          parts[own].template add<__half>(gpu::widen_keys(bytes.x, bytes.y), queries[2 * i]);
          parts[own].template add<__half>(gpu::widen_keys(bytes.z, bytes.w), queries[2 * i + 1]);
        }
      }
    }
    add_parts(logits, parts, tile, first_key + Warp::lane() / 4);
#pragma unroll
    for (int i = 0; i < 4 * Shared::kOctets; ++i)
      storage_.steps.logits[half()][own_head(i / 4, i)][first_key + Warp::lane() / 4 + i / 2 % 2 * 8] =
          logits.values[i / 4][i % 4];
  }

 private:
  __device__ int half() const { return static_cast<unsigned>(worker_) / 4; }
  __device__ int first_rope_value(int step) const { return Format::kLatentValues + 16 * (half() * kRopeSteps + step); }

  __device__ void add_parts(Logits& logits, const Logits (&parts)[kSegments], const typename Shared::Keys& tile,
                            int key) const {
    if constexpr (Format::kIsPacked) {
#pragma unroll
      for (int own = 0; own < kSegments; own += Shared::kSegmentsPerScale) {
        const int block = half() * (Shared::kScaleBlocks / 2) + own / Shared::kSegmentsPerScale;
        if (own == kSegments - 1 && Shared::is_plain(block)) break;
        const float scales[] = {tile.scale(key, block), tile.scale(key + 8, block)};
        logits.for_each(storage_.query_units[block], [&](int octet, int i, float unit) {
          float part = parts[own].values[octet][i];
          if constexpr (Shared::kSegmentsPerScale == 2) part += parts[own + 1].values[octet][i];
          logits.values[octet][i] = fmaf(part * unit, scales[i / 2], logits.values[octet][i]);
        });
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4 * Shared::kOctets; ++i) {
        const auto part = [&](int own) { return parts[own].values[i / 4][i % 4]; };
        logits.values[i / 4][i % 4] = (logits.values[i / 4][i % 4] + part(1)) + (part(2) + part(3));
      }
    }
  }

  Shared& storage_;
  int worker_;
  uint4 queries_[4 * kSegments];
  uint4 rope_queries_[2];
};

}  // namespace kvsieve::hopper::clustered
