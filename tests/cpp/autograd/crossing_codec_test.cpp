#include "autograd/crossing_codec.h"

#include "support/checks.h"

namespace gradwire::test {
namespace {

constexpr GlobalId kGroupContext = make_id(0, 1);

SendGroups group_of(uint64_t number, PeerId worker, SendGroups members = {}) {
  const Frontier names{{make_id(1, number), kGroupContext}};
  return {std::make_shared<const SendGroup>(make_id(0, number), worker, names, std::move(members))};
}

Crossing crossing_with(SendGroups groups) {
  const SendName send{make_id(0, 2), kGroupContext};
  return {send, {send}, 1, std::move(groups)};
}

TEST(CrossingCodec, ALongChainOfGroupsTravelsOnceAndNeedsNoRecursion) {
  constexpr uint64_t kLength = 100'000;
  SendGroups chain;
  for (uint64_t number = 1; number <= kLength; ++number) chain = group_of(number, 1, chain);
  Writer out;
  CrossingWriter writer;
  writer.write(crossing_with(chain), out);
  const size_t first_size = out.view().size();
  writer.write(crossing_with(chain), out);
  EXPECT_LT(out.view().size() - first_size, 64);

  Reader in(out.view());
  CrossingReader reader;
  const Crossing first = reader.read(kGroupContext, in);
  EXPECT_EQ(reader.read(kGroupContext, in).groups, first.groups);
  EXPECT_TRUE(in.at_end());
  std::unordered_set<GlobalId> seen;
  Frontier names;
  append_members(first.groups, seen, names);
  EXPECT_EQ(names.size(), kLength);
}

TEST(CrossingCodec, MalformedGroupsAreRefused) {
  const auto read_all = [](const Writer& written) {
    Reader in(written.view());
    CrossingReader reader;
    while (!in.at_end()) reader.read(kGroupContext, in);
  };
  const Crossing crossing = crossing_with(group_of(1, 1));
  Writer twice;
  CrossingWriter().write(crossing, twice);
  CrossingWriter writer;
  writer.write(crossing, twice);
  EXPECT_TRUE(throws<ProtocolError>("comes twice", [&] { read_all(twice); }));

  Writer undefined;
  writer.write(crossing, undefined);
  EXPECT_TRUE(throws<ProtocolError>("unknown group", [&] { read_all(undefined); }));

  Writer mixed;
  CrossingWriter().write(crossing_with(group_of(1, 2)), mixed);
  EXPECT_TRUE(throws<ProtocolError>("several workers", [&] { read_all(mixed); }));
}

}  // namespace
}  // namespace gradwire::test
