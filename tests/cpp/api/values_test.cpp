#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include <limits>

#include "support/team.h"

namespace {

struct Sample {
  std::string label;
  at::Tensor features;
};

}  // namespace

template <>
struct gradwire::Codec<Sample> {
  static Value encode(const Sample& sample) {
    return to_value(std::pair(sample.label, sample.features));
  }
  static Sample decode(const Value& value) {
    auto [label, features] = from_value<std::pair<std::string, at::Tensor>>(value);
    return {std::move(label), std::move(features)};
  }
};

namespace gradwire::test {
namespace {

class Values : public testing::Test {
 protected:
  Values() {
    team[1].define("echo", [](const Value& value) { return value; });
  }

  template <class T>
  T echo(const T& item) {
    return team[0].call<T>("b", "echo", item);
  }

  Team team;
};

TEST_F(Values, ScalarsAndStringsComeBackEqual) {
  EXPECT_TRUE(echo(true));
  EXPECT_EQ(echo(std::numeric_limits<int64_t>::min()), std::numeric_limits<int64_t>::min());
  EXPECT_EQ(echo(std::numeric_limits<int64_t>::max()), std::numeric_limits<int64_t>::max());
  EXPECT_EQ(echo(uint8_t{255}), 255);
  EXPECT_EQ(echo(0.1F), 0.1F);
  EXPECT_EQ(echo(-1e300), -1e300);
  EXPECT_EQ(echo(std::string("a\0\xff", 3)), std::string("a\0\xff", 3));
  EXPECT_EQ(echo(std::string(1 << 20, 'x')), std::string(1 << 20, 'x'));
  EXPECT_EQ(team[0].call<std::string>("b", "echo", "a literal"), "a literal");
}

TEST_F(Values, BytesMayStandForAStringButNotTheOtherWayRound) {
  EXPECT_EQ(echo(Bytes{"\xff"}), Bytes{"\xff"});
  EXPECT_EQ(team[0].call<std::string>("b", "echo", Bytes{"a"}), "a");
  EXPECT_TRUE(throws<Error>("expected bytes, got a string",
                            [&] { team[0].call<Bytes>("b", "echo", "a"); }));
}

TEST_F(Values, ContainersComeBackEqual) {
  const std::map<std::string, std::vector<std::optional<int>>> nested{{"x", {1, {}}}, {"", {}}};
  EXPECT_EQ(echo(nested), nested);
  const std::tuple<std::vector<bool>, std::unordered_map<int, double>> mixed{{true}, {{1, 2.0}}};
  EXPECT_EQ(echo(mixed), mixed);
}

TEST_F(Values, AnIntegerMayStandForARealButNotTheOtherWayRound) {
  EXPECT_EQ(team[0].call<double>("b", "echo", 2), 2.0);
  EXPECT_TRUE(throws<Error>("expected an integer, got a real number",
                            [&] { team[0].call<int>("b", "echo", 2.0); }));
}

TEST_F(Values, AnIntegerThatDoesNotFitIsRefused) {
  EXPECT_TRUE(throws<Error>("256 is out of range", [&] { team[0].call<uint8_t>(1, "echo", 256); }));
  EXPECT_TRUE(throws<Error>("-1 is out of range", [&] { team[0].call<uint64_t>(1, "echo", -1); }));
  EXPECT_TRUE(throws<Error>("out of range", [&] { echo(std::numeric_limits<uint64_t>::max()); }));
}

TEST_F(Values, TensorsKeepTheirElementsShapeAndType) {
  const at::Tensor base = at::arange(1 << 20).view({1024, 1024});
  for (const at::Tensor& sent : {base, base.t(), base.slice(1, 3, 900, 7), base[2][3],
                                 base.slice(0, 0, 0), base[0].to(at::kBFloat16), base[0].gt(5)}) {
    const at::Tensor back = echo(sent);
    EXPECT_EQ(back.scalar_type(), sent.scalar_type());
    EXPECT_TRUE(back.equal(sent));
  }
  EXPECT_FALSE(echo(at::Tensor()).defined());
}

TEST_F(Values, ATensorThatIsSentTwiceArrivesAsOne) {
  const at::Tensor tensor = at::arange(3);
  const auto [first, second] = echo(std::pair(tensor, tensor));
  EXPECT_TRUE(first.is_same(second));
}

TEST_F(Values, ACodecCarriesATypeOfTheUsersWithItsGradients) {
  team[1].define("triple", [](const Sample& in) {
    return Sample{in.label + "!", in.features * 3};
  });
  const at::Tensor features = at::arange(2, at::kFloat).requires_grad_();
  const Context context(team[0]);
  const auto out = team[0].call<Sample>("b", "triple", Sample{"cat", features});
  context.backward(out.features.sum());
  EXPECT_EQ(out.label, "cat!");
  EXPECT_TRUE(context.gradient(features).equal(features.new_full({2}, 3)));
}

TEST_F(Values, NestingBeyondTheLimitIsRefusedAtTheCaller) {
  Value deep;
  for (int depth = 1; depth < 64; ++depth) deep = {Value::List{deep}};
  EXPECT_EQ(echo(deep).as<Value::List>().size(), 1);
  deep = {Value::List{deep}};
  EXPECT_TRUE(throws<Error>("nested more than 64", [&] { team[0].call_async(1, "echo", deep); }));
}

}  // namespace
}  // namespace gradwire::test
