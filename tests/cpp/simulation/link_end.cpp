#include "simulation/link_end.h"

#include <algorithm>

namespace gradwire::simulation {

std::shared_ptr<LinkEnd> LinkEnd::dial(Node& dialer, Node& acceptor) {
  auto near = dialer.ends_.emplace_back(std::make_shared<LinkEnd>(dialer, acceptor.id_));
  const auto far = acceptor.ends_.emplace_back(std::make_shared<LinkEnd>(acceptor, dialer.id_));
  near->other_ = far.get();
  far->other_ = near.get();
  near->open_ = true;
  if (dialer.has_resets) {
    const auto connection = std::make_shared<Connection>();
    near->use_connection(connection, 0);
    far->use_connection(connection, 1);
  }
  dialer.linked_.insert(acceptor.id_);
  acceptor.linked_.insert(dialer.id_);
  if (acceptor.stopped_) far->abandon();
  near->deliver(true, [&dialer, &acceptor, far] {
    if (far->other_->closing_) return;  // it gave up during the handshake, with all its frames
    far->open_ = acceptor.listener_->on_accept(dialer.id_, dialer.greeting_, far);
    if (!far->open_) far->close_other_end();
  });
  return near;
}

std::shared_ptr<LinkEnd> LinkEnd::dial_nowhere(Node& dialer, PeerId peer) {
  auto end = dialer.ends_.emplace_back(std::make_shared<LinkEnd>(dialer, peer));
  end->other_ = end.get();
  end->open_ = true;
  end->close("it cannot be reached");
  return end;
}

void LinkEnd::send(FrameView frame) {
  if (closing_) return;
  ++node_.frames_sent_;
  if (resuming_) return resuming_->send(frame);
  const auto copy = std::make_shared<Frame>(Frame{std::string(frame.head), {}});
  for (const std::string_view blob : frame.blobs) {
    std::ranges::copy(blob, copy->blobs.emplace_back(Blob::allocate(blob.size())).data());
  }
  deliver(frame.blobs.empty(), [this, copy] {
    if (other_->open_) other_->receive(std::move(*copy));
  });
}

void LinkEnd::receive(Frame frame) {
  bytes_received_ += frame.head.size();
  if (node_.tap) node_.tap(peer_, frame);
  node_.listener_->on_frame(peer_, std::move(frame));
}

void LinkEnd::use_connection(const std::shared_ptr<Connection>& connection, int side) {
  connection_ = connection;
  resuming_ = std::make_unique<ResumingEnd>(connection, side, [this](Job arrive) {
    deliver(true, [this, arrive = std::move(arrive)] {
      arrive();
      other_->read();
    });
  });
}

void LinkEnd::read() {
  while (open_) {
    std::optional<Frame> frame = resuming_->next();
    if (!frame) return;
    receive(std::move(*frame));
  }
}

void LinkEnd::reset() {
  if (!resuming_) return;
  connection_->is_reset = true;
  connection_ = other_->connection_ = std::make_shared<Connection>();
  for (LinkEnd* end : {this, other_}) {
    end->node_.at(node_.now() + node_.world_.delay(), [end, connection = connection_] {
      if (end->closing_ || end->connection_ != connection) return;
      end->resuming_->resume(connection);
      end->read();
    });
  }
}

void LinkEnd::close(std::string reason) {
  if (!open_ || std::exchange(closing_, true)) return;
  node_.at(node_.now() + node_.world_.delay(), [this, reason = std::move(reason)] {
    open_ = false;
    close_other_end();
    node_.listener_->on_closed(peer_, *this, reason);
  });
}

void LinkEnd::abandon() {
  closing_ = true;
  if (!node_.silent_) close_other_end();
}

TimePoint LinkEnd::arrival(bool ordered) {
  const TimePoint earliest = std::max(node_.now() + node_.world_.delay(), ordered_until_);
  return ordered ? ordered_until_ = earliest : earliest + 4 * node_.world_.delay();
}

void LinkEnd::deliver(bool ordered, Job job) {
  node_.world_.at(arrival(ordered), [this, job = std::move(job)]() mutable {
    if (node_.now() <= node_.cut_) other_->node_.run_or_defer(std::move(job));
  });
}

void LinkEnd::close_other_end() {
  other_->node_.at(arrival(true), [this] { other_->close("the connection was closed"); });
}

}  // namespace gradwire::simulation
