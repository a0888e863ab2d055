// The rules of the source tree, read from its #include lines.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <string>
#include <string_view>

namespace kvsieve {
namespace {

namespace fs = std::filesystem;

// A folder of src/ may include its own files and those of a lower level. So no operation includes another.
int level_of(const fs::path& file) {
  static const std::map<std::string, int> levels = {{"kvsieve", 0}, {"base", 1},        {"cuda", 2},   {"cpu", 3},
                                                    {"formats", 4}, {"paging", 5},      {"select", 6}, {"indexer", 7},
                                                    {"topk", 7},    {"attention", 7},   {"cache", 7},  {"prepare", 7},
                                                    {"swap", 7},    {"distributed", 7}, {"info", 8},   {"binding", 9}};
  return levels.at(file.begin()->string());
}

TEST(Layout, AFolderIncludesOnlyThoseBelowIt) {
  constexpr std::string_view kInclude = "#include \"";
  const fs::path root = fs::path(KVSIEVE_SOURCE_DIR) / "src";
  int num_includes = 0;
  for (const auto& entry : fs::recursive_directory_iterator(root)) {
    if (!entry.is_regular_file()) continue;
    const fs::path file = entry.path().lexically_relative(root);
    std::ifstream text(entry.path());
    for (std::string line; std::getline(text, line);) {
      if (!line.starts_with(kInclude)) continue;
      const fs::path included = line.substr(kInclude.size(), line.find('"', kInclude.size()) - kInclude.size());
      EXPECT_TRUE(*included.begin() == *file.begin() || level_of(included) < level_of(file))
          << file << " includes " << included;
      ++num_includes;
    }
  }
  EXPECT_GT(num_includes, 0);
}

TEST(Layout, EveryKernelFileIsGivenItsArchitectures) {
  const fs::path root = KVSIEVE_SOURCE_DIR;
  std::ifstream file(root / "cmake/gpu_sources.cmake");
  const std::string lists(std::istreambuf_iterator<char>(file), {});
  for (const auto& entry : fs::recursive_directory_iterator(root / "src")) {
    if (entry.path().extension() != ".cu") continue;
    EXPECT_NE(lists.find(entry.path().lexically_relative(root).string()), std::string::npos) << entry.path();
  }
}

}  // namespace
}  // namespace kvsieve
