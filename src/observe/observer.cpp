#include "observe/observer.h"

#include "base/text.h"

namespace gradwire {

Observer::Observer(const Environment& env, Peers& peers, const StatusService::Sources& sources)
    : status(env, peers, sources), recorder(env, peers), collector(env, peers) {
  peers.on_admitted([this, &env, &peers](PeerId member) {
    collector.add_newcomer(member);
    if (member < peers.self().id) return;  // it is this worker that is joining
    env.log.inform(concat("Worker '", peers.member(member).name, "' has joined the job"));
  });
  peers.on_lost([&env, &peers](PeerId lost) {
    if (peers.is_stopping()) return;
    env.log.inform(concat("Worker '", peers.member(lost).name,
                          "' is gone: ", peers.end_reason(lost).value_or("")));
  });
}

}  // namespace gradwire
