#pragma once

namespace gradwire {

/// An accessor for a private member of one of torch's classes. An explicit instantiation may name
/// such a member, and this template then defines `member(Tag())` to return the pointer to it.
template <class Tag, auto kMember>
struct ExposeMember {
  friend constexpr auto member(Tag /*tag*/) { return kMember; }
};

#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wnon-template-friend"
#endif
/// The key of one member. `Name` is any type that no other member uses.
template <class Name>
struct MemberTag {
  friend constexpr auto member(MemberTag /*tag*/);
};
#pragma GCC diagnostic pop

}  // namespace gradwire
