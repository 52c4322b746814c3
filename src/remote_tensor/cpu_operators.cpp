#include "remote_tensor/cpu_operators.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>

#include <cmath>

#include "remote_tensor/ivalue_codec.h"

namespace gradwire {
namespace {

/// Scaled dot-product attention, in at least single precision.
struct Attention {
  /// `options` are the arguments dropout_p, is_causal, attn_mask and scale.
  Attention(std::span<const c10::IValue, 3> inputs, std::span<const c10::IValue, 4> options)
      : dtype(c10::promoteTypes(inputs[0].toTensor().scalar_type(), at::kFloat)),
        query(inputs[0].toTensor().to(dtype)),
        key(with_heads_of_query(inputs[1].toTensor())),
        value(with_heads_of_query(inputs[2].toTensor())),
        scale(options[3].isNone() ? 1 / std::sqrt(static_cast<double>(query.size(-1)))
                                  : options[3].toDouble()),
        scores(query.matmul(key.mT()).mul_(scale)) {
    if (options[2].isTensor() && options[2].toTensor().defined())
      scores.add_(options[2].toTensor());
    if (!options[1].toBool()) return;
    const at::Tensor all =
        at::ones({query.size(-2), key.size(-2)}, query.options().dtype(at::kBool));
    scores.masked_fill_(all.triu(1), -INFINITY);
  }

  at::Tensor with_heads_of_query(const at::Tensor& tensor) const {
    const int64_t repeats = query.size(1) / tensor.size(1);
    return repeats > 1 ? tensor.to(dtype).repeat_interleave(repeats, 1) : tensor.to(dtype);
  }

  /// Uses `scores` up.
  at::Tensor weights(const at::Tensor& log_sum) {
    return scores.sub_(log_sum.unsqueeze(-1)).exp_();
  }

  const at::ScalarType dtype;
  const at::Tensor query;
  const at::Tensor key;
  const at::Tensor value;
  const double scale;
  at::Tensor scores;
};

/// With the dtype, strides and number of heads of `like`.
at::Tensor shaped_like(const c10::IValue& like, const at::Tensor& values) {
  const at::Tensor result = at::empty_like(like.toTensor());
  if (values.size(1) == result.size(1)) return result.copy_(values);
  return result.copy_(values.unflatten(1, {result.size(1), -1}).sum(2));
}

Stack attention_forward(std::span<const c10::IValue> arguments) {
  Attention attention(arguments.first<3>(), arguments.last<4>());
  const at::Tensor log_sum = attention.scores.logsumexp(-1);
  log_sum.masked_fill_(log_sum.isneginf(), 0);  // a row that is all masked gives zeros
  return {shaped_like(arguments[0], attention.weights(log_sum).matmul(attention.value)), log_sum};
}

Stack attention_backward(std::span<const c10::IValue> arguments) {
  Attention attention(arguments.subspan<1, 3>(), arguments.last<4>());
  const at::Tensor gradient = arguments[0].toTensor().to(attention.dtype);
  const at::Tensor weights = attention.weights(arguments[5].toTensor());
  const at::Tensor of_scores = gradient.matmul(attention.value.mT());
  of_scores.sub_(of_scores.mul(weights).sum(-1, /*keepdim=*/true))
      .mul_(weights)
      .mul_(attention.scale);
  return {shaped_like(arguments[1], of_scores.matmul(attention.key)),
          shaped_like(arguments[2], of_scores.mT().matmul(attention.query)),
          shaped_like(arguments[3], weights.mT().matmul(gradient))};
}

/// Only a CPU's kernels of these take activations of another dtype than the weight's, as autocast
/// leaves them, or with the channels last.
void call_normalization(const OperatorTraits& op, Stack& stack) {
  const c10::FunctionSchema& schema = op.handle.schema();
  const c10::IValue& weight = stack[schema.argumentIndexWithName("weight").value_or(0)];
  const at::ScalarType given = stack[0].toTensor().scalar_type();
  const bool has_weight = weight.isTensor() && weight.toTensor().defined();
  const at::ScalarType dtype = has_weight ? weight.toTensor().scalar_type() : given;
  for (int i = 0; i <= schema.argumentIndexWithName("input").value_or(0); ++i) {
    stack[i] = stack[i].toTensor().to(dtype).contiguous();
  }
  op.handle.callBoxed(stack);
  if (stack[0].toTensor().defined()) stack[0] = stack[0].toTensor().to(given);
}

void call_on_host(const OperatorTraits& op, Stack& stack, c10::Device device) {
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  for (size_t i = 0; i < stack.size(); ++i) {
    stack[i] = map_tensors(stack[i], [&](const at::Tensor& tensor) {
      at::Tensor copy = tensor.cpu();
      if (op.arguments[i].is_written) written.emplace_back(tensor, copy);
      return copy;
    });
  }
  op.handle.callBoxed(stack);
  for (const auto& [tensor, copy] : written) tensor.resize_(copy.sizes()).copy_(copy);
  for (c10::IValue& result : stack) {
    result = map_tensors(result, [&](const at::Tensor& tensor) { return tensor.to(device); });
  }
}

}  // namespace

void call_on_accelerator(const OperatorTraits& op, Stack& stack, c10::Device device) {
  const std::string& name = op.handle.operator_name().name;
  const c10::DispatchKey key = c10::computeDispatchKey(std::nullopt, std::nullopt, device);
  if (name == "aten::_scaled_dot_product_flash_attention_for_cpu") {
    stack = attention_forward(stack);
  } else if (name == "aten::_scaled_dot_product_flash_attention_for_cpu_backward") {
    stack = attention_backward(stack);
  } else if (name.starts_with("aten::native_layer_norm") ||
             name.starts_with("aten::native_group_norm")) {
    call_normalization(op, stack);
  } else if (name.starts_with("aten::mkldnn_") || !op.handle.hasComputedKernelForDispatchKey(key)) {
    call_on_host(op, stack, device);
  } else {
    op.handle.callBoxed(stack);
  }
}

}  // namespace gradwire
