#pragma once

#include <memory>

#include "os/event_loop.h"
#include "transport/stream/frame_writer.h"

namespace gradwire {

/// Writes what a closed `writer` still holds, and then shuts the stream's socket down. If the
/// stream is full, `loop` goes on trying for some seconds. For the I/O thread.
void drain_and_close(EventLoop& loop, std::shared_ptr<Stream> stream, FrameWriter writer);

}  // namespace gradwire
