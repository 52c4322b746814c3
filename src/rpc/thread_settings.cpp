#include "rpc/thread_settings.h"

#include "device/streams.h"
#include "torch_internals/thread_modes.h"

namespace gradwire {

ThreadSettings::ThreadSettings()
    : apply_modes_(save_thread_modes()),
      autocast_(Autocast::current_in_full()),
      autocast_blocks_(open_autocast_blocks()),
      streams_(current_streams()) {
  if (!streams_.empty()) device_ = current_device(streams_.front().device_type());
}

void ThreadSettings::apply() const {
  apply_modes_();
  autocast_.restore_in_full();
  set_open_autocast_blocks(autocast_blocks_);
  reset_device_and_streams();
  for (const c10::Stream stream : streams_) select_stream(stream);
  if (device_) select_device(*device_);
}

}  // namespace gradwire
