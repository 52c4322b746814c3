#include "remote_tensor/instruction_queue.h"

#include <gtest/gtest.h>

#include <random>

namespace gradwire::test {
namespace {

/// Names each instruction by a number, which it carries as its epoch.
class Scheduling : public testing::Test {
 protected:
  InstructionQueue::Number add(uint32_t name, ItemId item, std::vector<StorageUse> uses = {},
                               Opcode opcode = Opcode::kRunOperator, uint8_t flags = 0) {
    InstructionHeader header{opcode, name, 0, item, flags};
    header.uses.append(uses.begin(), uses.end());
    return queue.add({std::move(header), {}, Reader({}), nullptr}, opcode == Opcode::kReceive);
  }

  std::vector<uint32_t> run(size_t most = SIZE_MAX) {
    std::vector<uint32_t> names;
    for (const ArrivedInstruction* next = nullptr; names.size() < most && (next = queue.next());) {
      names.push_back(next->header.epoch);
      for (const StorageId storage : queue.finish()) freed.push_back(storage);
    }
    return names;
  }

  using Names = std::vector<uint32_t>;
  static constexpr ItemId kOlder{1, 0};
  static constexpr ItemId kNewer{1, 1};
  InstructionQueue queue;
  std::vector<StorageId> freed;
};

TEST_F(Scheduling, AnItemThatWaitsForATensorLetsANewerOneRunAndThenComesFirst) {
  const auto receive = add(1, kOlder, {}, Opcode::kReceive);
  add(2, kOlder);
  add(3, kNewer);
  add(4, kNewer);
  EXPECT_EQ(run(1), Names({3}));
  queue.release(receive);
  EXPECT_EQ(run(), Names({1, 2, 4}));
}

TEST_F(Scheduling, WeightGradientsWaitForWhatAnotherStageNeeds) {
  add(1, kOlder, {{10, true}}, Opcode::kRunOperator, kMayOvertake);
  add(2, kOlder, {{11, true}}, Opcode::kRunOperator, kMayOvertake);
  add(3, kOlder, {{11, false}}, Opcode::kSend, kMayOvertake);
  add(4, kNewer);
  add(5, kNewer, {}, Opcode::kSend);
  EXPECT_EQ(run(), Names({2, 3, 4, 5, 1}));
}

TEST_F(Scheduling, WeightGradientsThatHoldANewItemBackWaitOnlyForTheirOwn) {
  add(1, kOlder, {{10, true}}, Opcode::kRunOperator, kMayOvertake);
  add(2, kOlder, {{11, true}}, Opcode::kRunOperator, kMayOvertake);
  add(3, kOlder, {{11, false}}, Opcode::kSend, kMayOvertake);
  add(4, kNewer);
  add(5, kNewer, {}, Opcode::kSend);
  add(6, kOlder, {}, Opcode::kSynchronize);
  EXPECT_EQ(run(), Names({2, 3, 1, 6, 4, 5}));
}

TEST_F(Scheduling, AFinishedResultLeavesBeforeAnOlderItemGoesOn) {
  const auto receive = add(1, kOlder, {}, Opcode::kReceive);
  add(2, kOlder, {}, Opcode::kSend);
  add(3, kNewer);
  add(4, kNewer, {}, Opcode::kSend);
  EXPECT_EQ(run(1), Names({3}));
  queue.release(receive);
  EXPECT_EQ(run(), Names({4, 1, 2}));
}

TEST_F(Scheduling, AStorageIsFreedAfterItsLastUser) {
  const auto receive = add(1, kOlder, {{10, false}}, Opcode::kReceive);
  add(2, kNewer, {{10, false}});
  EXPECT_TRUE(queue.try_free(11));
  EXPECT_FALSE(queue.try_free(10));
  run();
  EXPECT_TRUE(freed.empty());
  queue.release(receive);
  run();
  EXPECT_EQ(freed, std::vector<StorageId>{10});
}

TEST_F(Scheduling, UsesOfAStorageKeepTheirOrderUnlessBothOnlyRead) {
  std::mt19937 random(0);
  std::vector<StorageUse> uses;
  std::vector<InstructionQueue::Number> held;
  Names order;
  const auto run_some = [&](size_t most) { std::ranges::copy(run(most), back_inserter(order)); };
  for (uint32_t name = 0; name < 2000; ++name) {
    const ItemId item = random() % 6 == 0 ? ItemId() : ItemId{1, (name / 50) + (random() % 4)};
    const Opcode opcode =
        std::array{Opcode::kRunOperator, Opcode::kSend, Opcode::kReceive}[random() % 3];
    uses.push_back({random() % 20, random() % 3 == 0});
    const auto number = add(name, item, {uses.back()}, opcode, item ? random() % 4 : 0);
    if (opcode == Opcode::kReceive) held.push_back(number);
    if (!held.empty() && random() % 2 == 0) {
      std::swap(held[random() % held.size()], held.back());
      queue.release(held.back());
      held.pop_back();
    }
    run_some(random() % 3);
  }
  for (const auto number : held) queue.release(number);
  run_some(SIZE_MAX);
  ASSERT_EQ(order.size(), uses.size());
  EXPECT_FALSE(std::ranges::is_sorted(order));
  std::map<StorageId, uint32_t> last_write;
  std::map<StorageId, uint32_t> last_use;
  for (const uint32_t name : order) {
    const auto [storage, is_written] = uses[name];
    ASSERT_GE(name, is_written ? last_use[storage] : last_write[storage]);
    last_use[storage] = std::max(last_use[storage], name);
    if (is_written) last_write[storage] = name;
  }
}

}  // namespace
}  // namespace gradwire::test
