#include "remote_tensor/instruction_queue.h"

#include <algorithm>

namespace gradwire {

InstructionQueue::Number InstructionQueue::add(ArrivedInstruction instruction, bool is_held) {
  const Number number = first_ + entries_.size();
  Entry& entry = entries_.emplace_back(Entry{std::move(instruction)});
  const InstructionHeader& header = entry.instruction.header;
  entry.unmet = is_held ? 1 : 0;

  const Number before = std::exchange(newest_[header.item], number);
  if ((header.flags & kMayOvertake) == 0) require(number, before);
  if (header.item) {
    ++in_items_;
    require(number, newest_[ItemId()]);
  }
  if (in_items_ > 0) {
    for (const StorageUse& use : header.uses) require_users(number, use);
    if (header.first_result != 0) creators_[header.first_result] = number;
  }
  if (header.opcode == Opcode::kSynchronize && in_items_ > 0) {
    for (Number other = first_; other < number; ++other) {
      if (!header.item || entries_[other - first_].instruction.header.item == header.item) {
        require(number, other);
        if (header.item && find(other) != nullptr) promote(other, &Entry::is_due);
      }
    }
  }

  entry.is_awaited = !header.item || header.opcode == Opcode::kSynchronize;
  if (entry.unmet == 0) ready_.insert(rank_of(number));
  if (header.opcode == Opcode::kSend || header.request != 0) mark_awaited(number);
  return number;
}

void InstructionQueue::release(Number number) {
  if (--entries_[number - first_].unmet == 0) ready_.insert(rank_of(number));
}

const ArrivedInstruction* InstructionQueue::next() {
  if (ready_.empty()) return nullptr;
  running_ = std::get<Number>(ready_.extract(ready_.begin()).value());
  return &entries_[running_ - first_].instruction;
}

std::vector<StorageId> InstructionQueue::finish() {
  Entry& entry = entries_[running_ - first_];
  const InstructionHeader& header = entry.instruction.header;
  entry.is_finished = true;
  entry.instruction.batch = nullptr;
  for (const Number dependent : entry.dependents) release(dependent);
  if (!creators_.empty()) creators_.erase(header.first_result);
  if (header.item) {
    const auto newest = newest_.find(header.item);
    if (newest != newest_.end() && newest->second == running_) newest_.erase(newest);
    if (--in_items_ == 0) users_.clear();
  }
  std::vector<StorageId> freed = std::move(entry.to_free);
  std::erase_if(freed, [this](StorageId storage) { return !try_free(storage); });
  for (; !entries_.empty() && entries_.front().is_finished; ++first_) entries_.pop_front();
  return freed;
}

/// Any user outside a pipeline has finished, since it came before the instruction that frees.
bool InstructionQueue::try_free(StorageId storage) {
  if (in_items_ == 0) return true;
  Entry* user = find(creator_of_storage(storage));
  const auto users = users_.find(storage);
  if (users != users_.end()) {
    auto& readers = users->second.readers;
    while (!readers.empty() && find(readers.back()) == nullptr) readers.pop_back();
    if (Entry* last = find(readers.empty() ? users->second.writer : readers.back())) user = last;
  }
  if (user != nullptr) {
    user->to_free.push_back(storage);
  } else if (users != users_.end()) {
    users_.erase(users);
  }
  return user == nullptr;
}

InstructionQueue::Entry* InstructionQueue::find(Number number) {
  if (number < first_) return nullptr;
  Entry& entry = entries_[number - first_];
  return entry.is_finished ? nullptr : &entry;
}

InstructionQueue::Rank InstructionQueue::rank_of(Number number) {
  const Entry& entry = entries_[number - first_];
  const InstructionHeader& header = entry.instruction.header;
  const bool is_send = header.opcode == Opcode::kSend || header.opcode == Opcode::kRead;
  return {!is_send, !entry.is_awaited && !entry.is_due, header.item, !entry.is_awaited, number};
}

void InstructionQueue::require(Number dependent, Number prerequisite) {
  Entry* earlier = prerequisite != dependent ? find(prerequisite) : nullptr;
  if (earlier == nullptr) return;
  if (!earlier->dependents.empty() && earlier->dependents.back() == dependent) return;
  earlier->dependents.push_back(dependent);
  Entry& later = entries_[dependent - first_];
  later.prerequisites.push_back(prerequisite);
  ++later.unmet;
}

void InstructionQueue::require_users(Number number, const StorageUse& use) {
  Users& users = users_[use.storage];
  require(number, creator_of_storage(use.storage));
  require(number, users.writer);
  auto& readers = users.readers;
  if (use.is_written) {
    for (const Number reader : readers) require(number, reader);
    users = {number};
    return;
  }
  if (readers.size() == readers.capacity()) {
    const auto is_finished = [this](Number reader) { return find(reader) == nullptr; };
    readers.erase(std::ranges::remove_if(readers, is_finished).begin(), readers.end());
  }
  readers.push_back(number);
}

InstructionQueue::Number InstructionQueue::creator_of_storage(StorageId storage) const {
  const auto creator = creators_.find(storage - (storage % kIdsPerInstruction));
  return creator != creators_.end() ? creator->second : 0;
}

void InstructionQueue::promote(Number number, bool Entry::*flag) {
  Entry& entry = entries_[number - first_];
  const bool is_ready = entry.unmet == 0 && ready_.erase(rank_of(number)) != 0;
  entry.*flag = true;
  if (is_ready) ready_.insert(rank_of(number));
}

void InstructionQueue::mark_awaited(Number goal) {
  for (std::vector<Number> open{goal}; !open.empty();) {
    const Number number = open.back();
    open.pop_back();
    Entry* entry = find(number);
    if (entry == nullptr || entry->is_awaited) continue;
    promote(number, &Entry::is_awaited);
    open.insert(open.end(), entry->prerequisites.begin(), entry->prerequisites.end());
  }
}

}  // namespace gradwire
