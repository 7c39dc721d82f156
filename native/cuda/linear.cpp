#include "cuda/linear.h"

#include "cuda/gemm_scaling.h"
#include "cuda/moe.h"
#include "cuda/rowwise.h"
#include "cuda/transfers.h"

namespace lb::cuda {
namespace {

// From so many rows on, a quantized matrix is dequantized into the workspace, for cuBLASLt's faster GEMM.
constexpr int kDequantizeRows = 256;
// The fewest inputs in a split, so that writing its sums costs less than reading its weights.
constexpr int kShortestSplit = 512;

// A GEMM that reads no experts' choices.
TiledGemmArguments describe_gemm(char* out, const char* in, int rows, const DeviceWeight& weight, const Weight* bias) {
  const auto* quantized = weight.bits() ? static_cast<const QuantizedWeight*>(&weight) : nullptr;
  return {out,
          in,
          data_of(&weight),
          quantized ? quantized->row_scales() : nullptr,
          quantized ? quantized->groups() : nullptr,
          floats_of(bias),
          rows,
          weight.rows,
          weight.columns,
          std::ilogb(std::max(weight.group_size, 1)),
          nullptr,
          nullptr,
          1};
}

// A bound for any routing: each expert may leave one tile partly empty.
int max_tiles(int choices, int tile_rows, int experts) { return std::min(choices, choices / tile_rows + experts); }

}  // namespace

LinearLayers::LinearLayers(const Config& config, Uploader& uploader)
    : dtype_(config.dtype),
      max_rows_(workspace_rows(config)),
      resident_blocks_(kBlocksPerProcessor * device_attribute(cudaDevAttrMultiProcessorCount)),
      uploader_(uploader),
      stream_(uploader.stream()),
      cublas_(dtype_, stream_) {}

std::unique_ptr<Weight> LinearLayers::make_matrix(const MatrixSpec& spec) {
  const bool quantized = code_bits(spec.format) > 0;
  require(quantized || spec.format == dtype_, "on a GPU, a weight must be quantized or in the dtype");
  require(spec.columns % 8 == 0 || (!quantized && spec.experts == 0),
          "on a GPU, the inputs of quantized weights and of experts must be a multiple of 8");
  const size_t column_bytes = value_bytes(dtype_) * max_rows_;
  if (spec.gated) gate_up_.reserve(column_bytes * spec.rows);
  if (spec.format == LB_INT4 && spec.experts == 0) reordered_.reserve(column_bytes * spec.columns);
  if (spec.fp8_inputs) {
    require(spec.rows % kFp8Multiple == 0, "the outputs of an FP8 GEMM must be a multiple of 16");
    fp8_inputs_.reserve(size_t(max_rows_) * round_up(spec.columns, kPaddedColumns));
    input_scales_.reserve(sizeof(float) * max_rows_);
  } else if (quantized && spec.experts == 0) {
    if (max_rows_ >= kDequantizeRows) dequantized_.reserve(value_bytes(dtype_) * spec.rows * spec.columns);
    split_sums_.reserve(sizeof(float) * resident_blocks_ * kTallTileRows * kTallTileOutputs);
  }
  if (quantized) return std::make_unique<QuantizedWeight>(uploader_, spec, dtype_);
  return std::make_unique<FloatWeight>(uploader_, spec);
}

void LinearLayers::reserve_workspace(const MoeOp& op) {
  const DeviceWeight &gate_up = own(*op.gate_up), &down = own(*op.down);
  const int choices = max_rows_ * op.top_k;
  router_logits_.reserve(sizeof(float) * max_rows_ * own(*op.router).padded_rows());
  for (DeviceMemory* list : {&chosen_experts_, &choice_weights_, &sorted_choices_})
    list->reserve(sizeof(int) * choices);
  tiles_.reserve(sizeof(ExpertTile) * max_tiles(choices, tile_rows_for(1), down.experts));
  gate_up_.reserve(value_bytes(dtype_) * choices * std::max(gate_up.rows, down.rows));
  activated_.reserve(value_bytes(dtype_) * choices * down.columns);
}

Gemm LinearLayers::describe_cublas_gemm(char* out, const char* in, int rows, const DeviceWeight& weight,
                                        const Weight* bias) const {
  const char* biases = bias ? static_cast<const DeviceVector&>(*bias).in_dtype() : nullptr;
  return {out, in, data_of(&weight), biases, rows, max_rows_, weight.rows, weight.columns, weight.rows, dtype_};
}

void LinearLayers::quantized_gemm(char* out, const char* in, int rows, const QuantizedWeight& weight,
                                  const Weight* bias) {
  if (const int* order = weight.order.data<int>()) {
    reorder_columns({reordered_.data(), in, order, rows, weight.columns}, stream_);
    in = reordered_.data();
  }
  if (max_rows_ >= kDequantizeRows) {
    // A smaller step calls cuBLASLt too, with no rows. That is how the warm-up step, which is small, makes the plans.
    Gemm gemm = describe_cublas_gemm(out, in, rows >= kDequantizeRows ? rows : 0, weight, bias);
    gemm.weight = dequantized_.data();
    if (gemm.rows > 0)
      dequantize(dtype_, weight, describe_gemm(dequantized_.data(), nullptr, 0, weight, nullptr), stream_);
    cublas_.run(gemm);
    if (gemm.rows > 0) return;
  }

  const int tile_rows = tile_rows_for(rows), tile_count = ceil_div(rows, tile_rows);
  TiledGemmArguments gemm = describe_gemm(out, in, rows, weight, bias);
  if (tile_rows == kTallTileRows) {
    const int blocks = tile_count * ceil_div(weight.rows, kTallTileOutputs);
    gemm.splits = std::max(std::min(resident_blocks_ / blocks, weight.columns / kShortestSplit), 1);
  }
  if (gemm.splits > 1) gemm.out = split_sums_.data();
  tiled_gemm(dtype_, weight, tile_rows, tile_count, gemm, stream_);
  if (gemm.splits > 1)
    scale_sums(dtype_, {out, gemm.out, gemm.row_scales, nullptr, gemm.bias, rows, weight.rows, gemm.splits}, stream_);
}

// Only on Hopper does cuBLASLt take per-token and per-channel scales. So it multiplies the unscaled codes, and a second
// kernel applies the scales. The unscaled sums would overflow f16, so they are always in bf16.
void LinearLayers::fp8_gemm(char* out, const char* in, int rows, const QuantizedWeight& weight, const Weight* bias) {
  float* input_scales = input_scales_.data<float>();
  quantize_to_fp8(dtype_, {fp8_inputs_.data(), input_scales, in, rows, weight.columns}, stream_);
  Gemm gemm = describe_cublas_gemm(out, fp8_inputs_.data(), rows, weight, nullptr);
  gemm.inputs = round_up(weight.columns, kPaddedColumns);
  gemm.out_format = LB_BF16;
  gemm.is_fp8 = true;
  cublas_.run(gemm);
  scale_sums(dtype_, {out, out, weight.row_scales(), input_scales, floats_of(bias), rows, weight.rows, 1}, stream_);
}

void LinearLayers::linear(const LinearOp& op) {
  const DeviceWeight& weight = own(*op.weight);
  const int rows = own(*op.out).rows = own(*op.in).rows;
  char* out = weight.gated ? gate_up_.data() : data_of(op.out);
  const char* in = data_of(op.in);
  if (weight.bits() == 0) {
    cublas_.run(describe_cublas_gemm(out, in, rows, weight, op.bias));
  } else if (weight.fp8_inputs) {
    fp8_gemm(out, in, rows, static_cast<const QuantizedWeight&>(weight), op.bias);
  } else {
    quantized_gemm(out, in, rows, static_cast<const QuantizedWeight&>(weight), op.bias);
  }
  if (op.activation == LB_IDENTITY) return;
  activate(dtype_, {data_of(op.out), out, rows, weight.outputs(), op.activation, weight.gated}, stream_);
}

void LinearLayers::moe(const MoeOp& op) {
  const DeviceWeight& down = own(*op.down);
  const int rows = own(*op.out).rows = own(*op.in).rows, choices = rows * op.top_k;
  if (rows == 0) return;
  const int experts = down.experts, router_stride = own(*op.router).padded_rows();
  const int tile_rows = tile_rows_for(choices / experts), tile_count = max_tiles(choices, tile_rows, experts);
  logits(router_logits_.data<float>(), router_stride, data_of(op.router_in), rows, max_rows_, own(*op.router));
  route({router_logits_.data<float>(),
         chosen_experts_.data<int>(),
         choice_weights_.data<float>(),
         sorted_choices_.data<int>(),
         tiles_.data<ExpertTile>(),
         rows,
         router_stride,
         experts,
         op.top_k,
         tile_rows,
         tile_count,
         op.renormalize,
         floats_of(op.router_bias),
         floats_of(op.choice_bias),
         floats_of(op.expert_scales),
         op.scoring,
         op.group_count,
         op.top_groups,
         op.group_ranked_by,
         op.scale},
        stream_);
  const auto grouped_gemm = [&](const char* in, int choices_per_input, const DeviceWeight& weight, const Weight* bias) {
    TiledGemmArguments gemm = describe_gemm(gate_up_.data(), in, choices, weight, bias);
    gemm.tiles = tiles_.data<ExpertTile>();
    gemm.choices = sorted_choices_.data<int>();
    gemm.choices_per_input = choices_per_input;
    tiled_gemm(dtype_, weight, tile_rows, tile_count, gemm, stream_);
  };
  grouped_gemm(data_of(op.in), op.top_k, own(*op.gate_up), op.gate_up_bias);
  activate(dtype_,
           {activated_.data(), gate_up_.data(), choices, down.columns, op.activation, true, op.swiglu_limit,
            op.swiglu_alpha},
           stream_);
  grouped_gemm(activated_.data(), 1, down, op.down_bias);
  moe_sum(dtype_, {data_of(op.out), gate_up_.data(), choice_weights_.data<float>(), rows, down.rows, op.top_k},
          stream_);
}

void LinearLayers::logits(float* out, int stride, const char* in, int rows, int max_rows, const DeviceWeight& weight,
                          float scale) {
  require(weight.bits() == 0, "on a GPU, the LM head cannot be quantized");
  cublas_.run({out, in, data_of(&weight), nullptr, rows, max_rows, weight.padded_rows(), weight.columns, stride, LB_F32,
               scale});
}

}  // namespace lb::cuda
