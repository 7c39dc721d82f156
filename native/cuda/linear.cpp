#include "cuda/linear.h"

#include "cuda/moe.h"
#include "cuda/rowwise.h"
#include "cuda/transfers.h"

namespace lb::cuda {
namespace {

const void* scales_of(const DeviceWeight& weight) {
  return weight.kind.bits ? static_cast<const QuantizedWeight&>(weight).scales.data() : nullptr;
}

}  // namespace

LinearLayers::LinearLayers(const Config& config, Uploader& uploader)
    : config_(config),
      format_(config.weight_format),
      router_stride_(round_up(config.expert_count, 8)),
      uploader_(uploader),
      stream_(uploader.stream()),
      cublas_(format_, stream_) {
  if (config.expert_count == 0) return;
  const int choices = config.max_step_tokens * config.experts_per_token;
  router_logits_.reserve(sizeof(float) * config.max_step_tokens * router_stride_);
  for (DeviceMemory* list : {&chosen_experts_, &choice_weights_, &grouped_choices_})
    list->reserve(sizeof(int) * choices);
  tiles_.reserve(sizeof(ExpertTile) * max_tiles(choices, tile_rows_for(1)));
  expanded_.reserve(value_bytes(format_) * choices * config.expert_size);
}

std::unique_ptr<Weight> LinearLayers::make_matrix(int rows, int columns, MatrixKind kind) {
  require(columns % 8 == 0 || (kind.bits == 0 && kind.experts == 0),
          "on a GPU, the inputs of quantized weights and of experts must be a multiple of 8");
  const size_t column_bytes = value_bytes(format_) * config_.max_step_tokens;
  if (kind.experts > 0) halves_.reserve(column_bytes * config_.experts_per_token * rows);
  if (kind.epilogue == Epilogue::kGatedActivation) halves_.reserve(column_bytes * rows);
  if (kind.bits == 4 && kind.experts == 0) reordered_.reserve(column_bytes * columns);
  if (kind.bits == 0) return std::make_unique<FloatWeight>(uploader_, format_, rows, columns, kind);
  return std::make_unique<QuantizedWeight>(uploader_, format_, rows, columns, kind, config_.packed_group);
}

void LinearLayers::project(DeviceActivations& out, const DeviceActivations& in, Affine linear) {
  const DeviceWeight& weight = own(*linear.weight);
  const bool gated = weight.kind.epilogue == Epilogue::kGatedActivation;
  const int rows = out.rows = in.rows;
  char* sums = gated ? halves_.data() : out.memory.data();
  const char* inputs = in.memory.data();
  if (weight.kind.bits == 0) {
    cublas_.run({sums, inputs, data_of(&weight), data_of(linear.bias), rows, weight.rows, weight.columns, weight.rows,
                 format_});
  } else {
    if (const int* order = static_cast<const QuantizedWeight&>(weight).order.data<int>()) {
      reorder_columns({reordered_.data(), inputs, order, rows, weight.columns}, stream_);
      inputs = reordered_.data();
    }
    const int tile_rows = tile_rows_for(rows);
    tiled_gemm(format_, weight.kind.bits, tile_rows, ceil_div(rows, tile_rows),
               {sums, inputs, data_of(&weight), scales_of(weight), data_of(linear.bias), rows, weight.rows,
                weight.columns, config_.packed_group, nullptr, nullptr, 1},
               stream_);
  }
  if (weight.kind.epilogue == Epilogue::kNone) return;
  activate(format_, {out.memory.data(), sums, rows, out.width, config_.activation, gated}, stream_);
}

// However the choices fall: each expert may leave one tile partly empty.
int LinearLayers::max_tiles(int choices, int tile_rows) const {
  return std::min(choices, choices / tile_rows + config_.expert_count);
}

void LinearLayers::moe(DeviceActivations& out, const DeviceActivations& in, const Experts& experts) {
  const int rows = out.rows = in.rows, chosen = config_.experts_per_token, choices = rows * chosen;
  if (rows == 0) return;
  const int tile_rows = tile_rows_for(choices / config_.expert_count), tile_count = max_tiles(choices, tile_rows);
  score(router_logits_.data<float>(), router_stride_, in.memory.data(), rows, own(experts.router));
  route({router_logits_.data<float>(), chosen_experts_.data<int>(), choice_weights_.data<float>(),
         grouped_choices_.data<int>(), tiles_.data<ExpertTile>(), rows, router_stride_, config_.expert_count, chosen,
         tile_rows, tile_count, config_.renormalize_experts != 0},
        stream_);
  const auto multiply = [&](const char* inputs, int choices_per_input, const DeviceWeight& stack) {
    tiled_gemm(format_, stack.kind.bits, tile_rows, tile_count,
               {halves_.data(), inputs, data_of(&stack), scales_of(stack), nullptr, choices, stack.rows, stack.columns,
                config_.packed_group, tiles_.data<ExpertTile>(), grouped_choices_.data<int>(), choices_per_input},
               stream_);
  };
  multiply(in.memory.data(), chosen, own(experts.up));
  activate(format_, {expanded_.data(), halves_.data(), choices, config_.expert_size, config_.activation, true},
           stream_);
  multiply(expanded_.data(), 1, own(experts.down));
  moe_sum(format_, {out.memory.data(), halves_.data(), choice_weights_.data<float>(), rows, out.width, chosen},
          stream_);
}

void LinearLayers::score(float* out, int stride, const char* in, int rows, const DeviceWeight& weight) {
  cublas_.run({out, in, data_of(&weight), nullptr, rows, weight.rows, weight.columns, stride, LB_F32});
}

}  // namespace lb::cuda
