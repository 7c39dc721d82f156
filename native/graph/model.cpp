#include "graph/model.h"

#include "graph/require.h"

namespace lb {

Model::Model(const lb_model& model, const Config& config, Backend& backend)
    : config_(config), backend_(backend), weights_(model, backend) {
  require(model.buffer_count > 0, "the model has no buffer");
  for (int index = 0; index < model.buffer_count; ++index) {
    const auto [width, is_residual, holds_piece] = model.buffers[index];
    require(width > 0 && width <= kMaxWidth, "a buffer's width is not between 1 and 16,777,216");
    if (holds_piece) {
      buffers_.push_back(backend.encoder().make_rows(config.max_piece_rows, width, is_residual));
      piece_buffers_.push_back(buffers_.back().get());
    } else {
      buffers_.push_back(is_residual ? backend.make_residual(width) : backend.make_activations(width));
    }
  }
  if (model.encoder.op_count > 0) bind_encoder(model);
  bind_decoder(model);
}

void Model::capture_cuda_graphs() {
  if (!weights_.complete()) return;
  if (!encoder_stages_.empty()) {
    Step step;
    step.encoder_runs = make_warm_up_runs(encoder_inputs_, config_);
    backend_.warm_up(step, [&] { encode(step.encoder_runs, nullptr); });
  }
  backend_.capture_cuda_graphs([this] { run_layers(nullptr); }, decoder_ops_.back().run);
}

void Model::begin(const Step& step) {
  require(weights_.complete(), "a step was submitted before all weights were written");
  step_ = &step;
  replayed_ = !backend_.begin_step(step);
}

void Model::forward(int32_t* heartbeat) {
  encode(step_->encoder_runs, heartbeat);
  if (!replayed_ && !step_->rows.empty()) run_layers(heartbeat);
}

void Model::sample() {
  decoder_ops_.back().run();
  backend_.end_step();
}

void Model::run_layers(int32_t* heartbeat) {
  for (const BoundOp& op : decoder_ops_) {
    if (op.kind != LB_OP_SAMPLE) op.run();
    const bool is_layer = op.kind == LB_OP_ATTENTION || op.kind == LB_OP_GATED_DELTA;
    if (heartbeat && is_layer) __atomic_fetch_add(heartbeat, 1, __ATOMIC_RELAXED);
  }
}

}  // namespace lb
