// Times an empty call from C++ against a futex round trip between the same two processes.

#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <vector>

#include "gradwire/worker.h"

namespace {

constexpr int kRounds = 5;
constexpr int kRuns = 20'000;

using Microseconds = std::vector<double>;

/// A turn that two processes hand to each other, sleeping in between.
class Baton {
 public:
  void pass_to(uint32_t rank) {
    holder_ = rank;
    syscall(SYS_futex, &holder_, FUTEX_WAKE, 1);
  }
  void await(uint32_t rank) {
    while (holder_ != rank) syscall(SYS_futex, &holder_, FUTEX_WAIT, 1 - rank, nullptr);
  }

 private:
  std::atomic<uint32_t> holder_ = 0;
};

/// Keeps this thread on one core. Left alone, the kernel sometimes puts both ends of a futex on the
/// same core, and what is timed is then a context switch and no wake-up.
class Pinned {
 public:
  explicit Pinned(int rank) {
    sched_getaffinity(0, sizeof allowed_, &allowed_);
    cpu_set_t one{};
    for (int core = 0, seen = 0; core < CPU_SETSIZE; ++core) {
      if (CPU_ISSET(core, &allowed_) && seen++ == rank) CPU_SET(core, &one);
    }
    sched_setaffinity(0, sizeof one, &one);
  }
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  ~Pinned() { sched_setaffinity(0, sizeof allowed_, &allowed_); }

 private:
  cpu_set_t allowed_{};
};

template <class Action>
void time_runs(Microseconds& times, const Action& action) {
  for (int run = 0; run < kRuns; ++run) {
    const auto start = std::chrono::steady_clock::now();
    action();
    const auto took = std::chrono::steady_clock::now() - start;
    times.push_back(std::chrono::duration<double, std::micro>(took).count());
  }
}

double print_row(const char* name, Microseconds times) {
  std::ranges::sort(times);
  const double median = times[times.size() / 2];
  std::printf("| %s | %.2f µs | %.2f µs |\n", name, median, times[times.size() * 99 / 100]);
  return median;
}

void measure(gradwire::Worker& worker, Baton& baton) {
  Microseconds calls;
  Microseconds trips;
  for (int round = 0; round < kRounds; ++round) {
    time_runs(calls, [&] { worker.call(1, "nothing"); });
    const Pinned pinned(0);
    time_runs(trips, [&] {
      baton.pass_to(1);
      baton.await(0);
    });
  }
  std::printf("| Work | Time | p99 |\n| --- | ---: | ---: |\n");
  const double call = print_row("Empty call from C++", std::move(calls));
  const double trip = print_row("Futex round trip between two cores", std::move(trips));
  std::printf("\nA call takes %.2f× a futex round trip.\n", call / trip);
}

void answer(Baton& baton) {
  const Pinned pinned(1);
  for (int run = 0; run < kRounds * kRuns; ++run) {
    baton.await(1);
    baton.pass_to(0);
  }
}

bool run() {
  void* page =
      mmap(nullptr, sizeof(Baton), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  std::string folder = std::filesystem::temp_directory_path() / "gradwire-futex-XXXXXX";
  if (page == MAP_FAILED || mkdtemp(folder.data()) == nullptr) {
    throw std::runtime_error("cannot make a shared page and a temporary folder");
  }
  Baton& baton = *new (page) Baton;
  setenv("GRADWIRE_INTERFACE", "lo", 1);  // NOLINT(concurrency-mt-unsafe): no thread runs yet
  const pid_t child = fork();
  if (child < 0) throw std::runtime_error("cannot start a second process");
  if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);

  gradwire::Worker worker(
      child == 0 ? "callee" : "caller",
      {.init_method = "file://" + folder + "/store", .rank = child == 0 ? 1 : 0, .world_size = 2});
  worker.define("nothing", [] {});
  worker.join();
  child == 0 ? answer(baton) : measure(worker, baton);
  worker.shutdown();
  if (child == 0) return true;
  int status = 0;
  waitpid(child, &status, 0);
  std::filesystem::remove_all(folder);
  return status == 0;
}

}  // namespace

int main() {
  try {
    return run() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return EXIT_FAILURE;
  }
}
