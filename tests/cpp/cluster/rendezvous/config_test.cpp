#include "cluster/rendezvous/config.h"

#include <gtest/gtest.h>

#include <map>
#include <set>

#include "cluster/member.h"

namespace gradwire {
namespace {

using Settings = std::map<std::string, std::string>;

/// Those of `first` win.
Settings operator+(Settings first, const Settings& second) {
  first.insert(second.begin(), second.end());
  return first;
}

const Settings kBatchScript{{"SLURM_JOB_ID", "77"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}};
const Settings kSrun = Settings{{"SLURM_PROCID", "5"},
                                {"SLURM_STEP_ID", "0"},
                                {"SLURM_STEP_NUM_TASKS", "6"},
                                {"SLURM_STEP_NUM_NODES", "3"},
                                {"SLURM_STEP_NODELIST", "gpu[07-09]"}} +
                       kBatchScript;
const Settings kMpirun{{"OMPI_COMM_WORLD_RANK", "2"},
                       {"OMPI_COMM_WORLD_SIZE", "4"},
                       {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"},
                       {"PMIX_NAMESPACE", "123"}};
const Settings kTorchrun{{"RANK", "1"},
                         {"WORLD_SIZE", "2"},
                         {"GROUP_WORLD_SIZE", "1"},
                         {"LOCAL_WORLD_SIZE", "2"},
                         {"MASTER_ADDR", "localhost"},
                         {"MASTER_PORT", "29500"},
                         {"TORCHELASTIC_RESTART_COUNT", "0"}};

RendezvousConfig parse(const Settings& settings, std::optional<int> rank = {},
                       std::optional<int> world_size = {}, const std::string& method = "env://") {
  return RendezvousConfig::parse(method, rank, world_size, [&](const char* name) {
    return settings.contains(name) ? std::optional(settings.at(name)) : std::nullopt;
  });
}

std::string place(const RendezvousConfig& config) {
  return concat(config.rank, " of ", config.world_size.value_or(0), " at ", config.host);
}

template <class... Arguments>
void expect_refusal(const std::string& text, const Settings& settings, Arguments... arguments) {
  try {
    ADD_FAILURE() << "it gives " << place(parse(settings, arguments...));
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find(text), std::string::npos) << error.what();
  }
}

TEST(RendezvousConfig, SrunGivesTheRankTheSizeOfTheStepAndItsFirstNode) {
  EXPECT_EQ(place(parse(kSrun)), "5 of 6 at gpu07");
  EXPECT_EQ(place(parse(Settings{{"SLURM_STEP_NUM_NODES", "1"}} + kSrun)), "5 of 6 at 127.0.0.1");
  EXPECT_EQ(place(parse(kSrun, {}, {}, "tcp://head:1")), "5 of 6 at head");
}

TEST(RendezvousConfig, TheUsersVariablesWinOverTheLaunchers) {
  const RendezvousConfig config = parse(
      Settings{{"MASTER_ADDR", "[fd00::1]"}, {"MASTER_PORT", "9"}, {"WORLD_SIZE", "7"}} + kSrun);
  EXPECT_EQ(place(config), "5 of 7 at fd00::1");
  EXPECT_EQ(config.port, 9);
}

TEST(RendezvousConfig, TheInnermostLauncherCounts) {
  EXPECT_EQ(place(parse(kMpirun + kSrun)), "2 of 4 at 127.0.0.1");
  EXPECT_EQ(place(parse(kTorchrun + kMpirun + kSrun)), "1 of 2 at localhost");
}

TEST(RendezvousConfig, ABatchScriptIsNoRankOfItsJob) {
  expect_refusal("start each worker with torchrun, srun or mpirun", kBatchScript);
}

TEST(RendezvousConfig, WorkersThatATaskStartsItselfKeepTheirOwnGroup) {
  const Settings master{{"MASTER_ADDR", "head"}, {"MASTER_PORT", "9"}};
  EXPECT_EQ(place(parse(master + kSrun, 1)), "1 of 0 at head");
  expect_refusal("MASTER_ADDR expected", kSrun, 1, 2);
}

TEST(RendezvousConfig, MpirunOverSeveralNodesSaysHowToNameTheMaster) {
  const Settings spread = Settings{{"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}} + kMpirun;
  expect_refusal("-x MASTER_ADDR=HOST", spread);
  EXPECT_EQ(place(parse(Settings{{"MASTER_ADDR", "head"}} + spread)), "2 of 4 at head");
}

TEST(RendezvousConfig, AMalformedVariableIsNamed) {
  expect_refusal("SLURM_PROCID must be a whole number", Settings{{"SLURM_PROCID", "x"}} + kSrun);
}

TEST(RendezvousConfig, TheRanksOfAStepShareAPortAndAScopeThatOtherStepsDoNot) {
  EXPECT_EQ(parse(kSrun).port, parse(Settings{{"SLURM_PROCID", "0"}} + kSrun).port);
  std::set<int> ports;
  std::set<std::string> scopes;
  for (const char* job : {"77", "78", "79"}) {
    for (const char* step : {"0", "1", "2"}) {
      const auto config = parse(Settings{{"SLURM_JOB_ID", job}, {"SLURM_STEP_ID", step}} + kSrun);
      ports.insert(config.port);
      scopes.insert(config.job);
    }
  }
  EXPECT_EQ(ports.size(), 9);
  EXPECT_EQ(scopes.size(), 9);
  EXPECT_GE(*ports.begin(), 20'000);
  EXPECT_LT(*ports.rbegin(), 29'000);
}

TEST(RendezvousConfig, ALoopbackMasterConfinesAJobUnlessTorchrunSpreadsIt) {
  EXPECT_TRUE(parse(kTorchrun).is_loopback());
  EXPECT_FALSE(parse(Settings{{"GROUP_WORLD_SIZE", "2"}} + kTorchrun).is_loopback());
  EXPECT_FALSE(parse({}, 0, 1, "tcp://127.example:1").is_loopback());
}

TEST(RendezvousConfig, AGroupWithinOneOfTorchrunsNodesKeepsItsLoopbackMaster) {
  const Settings wide = Settings{{"GROUP_WORLD_SIZE", "2"}, {"WORLD_SIZE", "4"}} + kTorchrun;
  EXPECT_TRUE(parse(wide, 1, 2, "tcp://127.0.0.1:1").is_loopback());
  EXPECT_TRUE(parse(wide, 1, {}, "tcp://127.0.0.1:1").is_loopback());
}

TEST(RendezvousConfig, OnlyAGroupOfTheLaunchersOwnProcessesIsKnownToBeOnItsNode) {
  const Settings master{{"MASTER_ADDR", "head"}, {"MASTER_PORT", "9"}};
  for (const Settings& each :
       {kTorchrun, kMpirun, Settings{{"SLURM_STEP_NUM_NODES", "1"}} + kSrun}) {
    EXPECT_TRUE(parse(master + each).is_on_one_node());
    EXPECT_FALSE(parse(master + each, 1, 9).is_on_one_node());
    EXPECT_FALSE(parse(Settings{{"WORLD_SIZE", "9"}} + master + each).is_on_one_node());
  }
  EXPECT_FALSE(parse(kSrun).is_on_one_node());
}

TEST(FirstHost, ReadsEveryFormOfSlurmsLists) {
  EXPECT_EQ(first_host("node"), "node");
  EXPECT_EQ(first_host("a-1,b[2-3]"), "a-1");
  EXPECT_EQ(first_host("gpu[007,009-011],cpu1"), "gpu007");
  EXPECT_EQ(first_host("rack[1-2]-n[05-08,10]-ib,x"), "rack1-n05-ib");
}

TEST(WorkerName, TakesTheRankInPlaceOfItsField) {
  EXPECT_EQ(name_for_rank("w{rank}-{rank}", 12), "w12-12");
  EXPECT_THROW(name_for_rank("w{size}", 12), Error);
}

}  // namespace
}  // namespace gradwire
