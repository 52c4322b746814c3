#include "base/parameter_lock.h"

#include <thread>

#include "support/checks.h"

namespace gradwire::test {
namespace {

constexpr GlobalId kReadersContext = make_id(1, 1);

TEST(ParameterLock, AReaderWorksForItsContextsCreatorExceptWhilePaused) {
  ParameterLock lock;
  const ParameterLock::Reader reader(lock, kReadersContext, /*caller=*/2);
  {
    const ParameterLock::Pause pause;
    EXPECT_EQ(ParameterLock::Reader::current_trainer(0), 0);
  }
  EXPECT_EQ(ParameterLock::Reader::current_trainer(0), 1);
}

TEST(ParameterLock, AWriterPassesABlockedReaderAndLearnsThatItRanMeanwhile) {
  ParameterLock lock;
  Event reading;
  Event writing;
  std::thread blocked([&] {
    const ParameterLock::Reader reader(lock, kReadersContext, 0);
    reading.set();
    EXPECT_TRUE(happens(writing));
  });
  EXPECT_TRUE(happens(reading));
  ParameterLock::Writer writer(lock, 2);
  writing.set();
  blocked.join();
  EXPECT_TRUE(writer.overlapped(kReadersContext));
  EXPECT_FALSE(writer.overlapped(make_id(3, 1)));
}

}  // namespace
}  // namespace gradwire::test
