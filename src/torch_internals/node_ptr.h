#pragma once

#include <torch/csrc/autograd/function.h>

#include <memory>
#include <type_traits>
#include <typeinfo>

namespace gradwire {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using torch::autograd::variable_list;

/// A shared_ptr in torch 2.10, an intrusive_ptr in 2.14.
using NodePtr = decltype(Edge::function);

template <class T, class... Args>
NodePtr make_node(Args&&... args) {
  if constexpr (std::is_same_v<NodePtr, std::shared_ptr<Node>>) {
    // torch's deleter frees a long chain without recursion.
    return std::shared_ptr<T>(new T(std::forward<Args>(args)...),
                              [](T* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<T>(std::forward<Args>(args)...);
  }
}

/// Null unless `node` is exactly a T. Cheaper than dynamic_cast.
template <class T>
T* node_as(Node* node) {
  return typeid(*node) == typeid(T) ? static_cast<T*>(node) : nullptr;
}

}  // namespace gradwire
