#include "kvsieve/route.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "attention/gpu/scratch.h"
#include "attention/route.h"
#include "host_support.h"
#include "kvsieve/kvsieve.h"
#include "topk/route.h"

namespace kvsieve::gpu {
namespace {

constexpr CardFacts kCard{.compute_capability = 90, .num_sms = 132, .max_shared_bytes = 232'448};

TEST(Route, AMadeUpCardNeedsNoGpu) {
  const std::vector<KernelLaunch> launches =
      route("index_topk", {{"rows", 64}, {"keys", 65536}, {"k", 2048}}, kCard, 40);
  ASSERT_EQ(launches.size(), 1U);
  EXPECT_EQ(launches[0].kernel, "decode_kernel");
  EXPECT_EQ(launches[0].choices.at("blocks"), 40);
}

TEST(Route, TheCardsWorkspaceServesEveryBudget) {
  const std::size_t room = AttentionScratch::bytes(max_partials(kCard.num_sms));
  for (int budget = 1; budget <= kCard.num_sms; ++budget) {
    const Card card(kCard, budget);
    for (const int rows : {1, 2, 7, 66, 67, 300, 5000}) {
      EXPECT_LE(may_split(rows, 1 << 20, card.sms), may_split(rows, 1 << 20, kCard.num_sms));
      for (const int heads : {1, 16, 40, 128}) {
        const AttentionShape shape{.num_rows = rows, .num_heads = heads, .max_length = 1 << 20, .num_requests = {}};
        EXPECT_LE(AttentionScratch::bytes(route_dense(shape, Backend::kHopper, card).first.partials), room);
        EXPECT_LE(AttentionScratch::bytes(route_sparse(shape, Backend::kHopper, card).partials), room);
      }
    }
  }
}

TEST(Route, ANegativeBudgetIsRefusedBeforeAnythingIsWritten) {
  const float score = 1.0F;
  std::int32_t pick = 7;
  const auto call = [&] {
    topk({.scores = contiguous(&score, DType::kFloat32, {1, 1})}, 1, {.out = contiguous(&pick, DType::kInt32, {1, 1})},
         {.max_sms = -1});
  };
  EXPECT_TRUE(message_of(call).starts_with("topk: max_sms is -1"));
  EXPECT_EQ(pick, 7);
}

}  // namespace
}  // namespace kvsieve::gpu
