#include "base/json.h"

#include "support/backends.h"

namespace blockdraft::testing {
namespace {

template <class T>
T value_of(const std::string& text) {
  return Config(parse_json(R"({"key": )" + text + "}", "file"), "file").get<T>("key");
}

TEST(Config, ReadsWholeNumbersHoweverTheyAreSpelt) {
  EXPECT_EQ(value_of<std::vector<int32_t>>("[-2147483648, 2147483647, 7.0, 1e3]"),
            (std::vector<int32_t>{INT32_MIN, INT32_MAX, 7, 1000}));
  EXPECT_EQ(value_of<uint64_t>("18446744073709551615"), UINT64_MAX);
}

TEST(Config, RefusesWhatAnIntegerCannotHold) {
  using Choices = std::map<std::string, int>;
  for (const std::string number : {"1.5", "2147483648", "-2147483649", "-88888888888888888888888888882", "true"}) {
    EXPECT_TRUE(refusal([&] { value_of<int32_t>(number); }).starts_with(R"(file: "key" cannot be)")) << number;
    EXPECT_NE(refusal([&] { value_of<std::vector<std::vector<int32_t>>>("[[1], [" + number + "]]"); }), "") << number;
    EXPECT_NE(refusal([&] { value_of<Choices>(R"({"a": )" + number + "}"); }), "") << number;
  }
  EXPECT_NE(refusal([] { value_of<std::array<uint64_t, 2>>("[0, -1]"); }), "");
}

}  // namespace
}  // namespace blockdraft::testing
