#include "api/futures.h"
#include "gradwire/status.h"
#include "gradwire/trace.h"
#include "gradwire/worker.h"
#include "observe/observer.h"
#include "observe/trace/tracing.h"

namespace gradwire {
namespace {

Observer& observer_of(const Worker& worker, Timeout timeout) {
  check_timeout(timeout);
  return runtime_of(worker).observer();
}

}  // namespace

Status status(const Worker& worker, Timeout timeout) {
  return observer_of(worker, timeout).status.gather(timeout);
}

Trace::Trace(const Worker& worker, const std::string& path, Timeout timeout)
    : tracing_(std::make_unique<Tracing>(observer_of(worker, timeout).collector, path, timeout)) {}

Trace::~Trace() {
  try {
    finish();
  } catch (const std::exception& error) {
    tracing_->env().log.warn(error.what());
  }
}

void Trace::finish() {
  tracing_->finish();
}

}  // namespace gradwire
