#include "cpu/moe.h"

namespace lb::cpu {

MatrixStack::MatrixStack(int rows, int columns, MatrixKind kind, Workspace& workspace) : rows_(rows) {
  for (int expert = 0; expert < kind.experts; ++expert) {
    matrices_.push_back(make_matrix(rows, columns, kind.epilogue, kind.bits, workspace));
  }
}

void MatrixStack::write(const lb_slab& slab, const void* data) {
  lb_slab own = slab;
  own.first_row %= rows_;
  matrices_[size_t(slab.first_row / rows_)]->write(own, data);
}

void MatrixStack::write_codes(const Int4Rows& band) {
  Int4Rows own = band;
  own.first_row %= rows_;
  matrices_[size_t(band.first_row / rows_)]->write_codes(own);
}

Moe::Moe(const Config& config)
    : config_(config),
      logits_(config.expert_count),
      inputs_(config.hidden_size),
      expanded_(config.expert_size),
      outputs_(config.hidden_size),
      choices_(size_t(config.expert_count)) {}

void Moe::route(float* logits, int row) {
  float* const end = logits + config_.expert_count;
  const float peak = *std::max_element(logits, end);
  float all = 0, chosen = 0;
  for (float* odds = logits; odds != end; ++odds) all += * odds = std::exp(*odds - peak);

  Choice* made[kMaxChosenExperts];
  for (int place = 0; place < config_.experts_per_token; ++place) {
    // Whatever NaN compares as, this finds an expert that has not been chosen.
    float* best = std::max_element(logits, end, [](float a, float b) { return b != -1 && (a == -1 || a < b); });
    made[place] = &choices_[size_t(best - logits)].emplace_back(Choice{row, *best});
    chosen += *best;
    *best = -1;
  }
  for (int place = 0; place < config_.experts_per_token; ++place) {
    made[place]->weight /= config_.renormalize_experts ? chosen : all;
  }
}

void Moe::mix(RowSpan out, RowSpan in, const Experts& experts) {
  const int width = config_.hidden_size;
  matrix(experts.router).multiply(logits_.resize(in.rows), in, nullptr);
  for (std::vector<Choice>& own : choices_) own.clear();
  for (int row = 0; row < in.rows; ++row) {
    route(logits_.span().row(row), row);
    std::fill_n(out.row(row), width, 0.0f);
  }

  // A row's outputs are added in the experts' order, whatever else is in the step.
  for (int expert = 0; expert < config_.expert_count; ++expert) {
    const std::vector<Choice>& own = choices_[size_t(expert)];
    const int rows = int(own.size());
    const RowSpan inputs = inputs_.resize(rows), expanded = expanded_.resize(rows), outputs = outputs_.resize(rows);
    for (int row = 0; row < rows; ++row) std::copy_n(in.row(own[row].row), width, inputs.row(row));
    static_cast<const MatrixStack&>(experts.up)[expert].multiply(expanded, inputs, nullptr);
    static_cast<const MatrixStack&>(experts.down)[expert].multiply(outputs, expanded, nullptr);
    for (int row = 0; row < rows; ++row) {
      float* mixed = out.row(own[row].row);
      const float *output = outputs.row(row), weight = own[row].weight;
      for (int at = 0; at < width; ++at) mixed[at] += weight * output[at];
    }
  }
}

}  // namespace lb::cpu
