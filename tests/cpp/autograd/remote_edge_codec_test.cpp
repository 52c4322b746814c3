#include "autograd/remote_edge_codec.h"

#include "support/checks.h"

namespace gradwire::test {
namespace {

constexpr GlobalId kGroupContext = make_id(0, 1);

SendGroups group_of(uint64_t number, PeerId worker, SendGroups members = {}) {
  const Frontier names{{make_id(1, number), kGroupContext}};
  return {std::make_shared<const SendGroup>(make_id(0, number), worker, names, std::move(members))};
}

RemoteEdge remote_edge_with(SendGroups groups) {
  const SendId send{make_id(0, 2), kGroupContext};
  return {send, {send}, 1, std::move(groups)};
}

TEST(RemoteEdgeCodec, ALongChainOfGroupsTravelsOnceAndNeedsNoRecursion) {
  constexpr uint64_t kLength = 100'000;
  SendGroups chain;
  for (uint64_t number = 1; number <= kLength; ++number) chain = group_of(number, 1, chain);
  Writer out;
  RemoteEdgeWriter writer;
  writer.write(remote_edge_with(chain), out);
  const size_t first_size = out.view().size();
  writer.write(remote_edge_with(chain), out);
  EXPECT_LT(out.view().size() - first_size, 64);

  Reader in(out.view());
  RemoteEdgeReader reader;
  const RemoteEdge first = reader.read(kGroupContext, in);
  EXPECT_EQ(reader.read(kGroupContext, in).groups, first.groups);
  EXPECT_TRUE(in.at_end());
  std::unordered_set<GlobalId> seen;
  Frontier names;
  append_members(first.groups, seen, names);
  EXPECT_EQ(names.size(), kLength);
}

TEST(RemoteEdgeCodec, MalformedGroupsAreRefused) {
  const auto read_all = [](const Writer& written) {
    Reader in(written.view());
    RemoteEdgeReader reader;
    while (!in.at_end()) reader.read(kGroupContext, in);
  };
  const RemoteEdge remote_edge = remote_edge_with(group_of(1, 1));
  Writer twice;
  RemoteEdgeWriter().write(remote_edge, twice);
  RemoteEdgeWriter writer;
  writer.write(remote_edge, twice);
  EXPECT_TRUE(throws<ProtocolError>("comes twice", [&] { read_all(twice); }));

  Writer undefined;
  writer.write(remote_edge, undefined);
  EXPECT_TRUE(throws<ProtocolError>("unknown group", [&] { read_all(undefined); }));

  Writer mixed;
  RemoteEdgeWriter().write(remote_edge_with(group_of(1, 2)), mixed);
  EXPECT_TRUE(throws<ProtocolError>("several workers", [&] { read_all(mixed); }));
}

}  // namespace
}  // namespace gradwire::test
