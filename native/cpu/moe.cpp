#include "cpu/moe.h"

namespace lb::cpu {

ExpertMatrices::ExpertMatrices(const MatrixSpec& spec, Workspace& workspace) : spec_(spec) {
  for (int expert = 0; expert < spec.experts; ++expert) matrices_.push_back(make_matrix(spec, workspace));
}

void ExpertMatrices::write(const lb_slab& slab, const void* data) {
  lb_slab own = slab;
  own.first_row %= spec_.rows;
  matrices_[size_t(slab.first_row / spec_.rows)]->write(own, data);
}

void ExpertMatrices::write_codes(const Int4Rows& band) {
  Int4Rows own = band;
  own.first_row %= spec_.rows;
  matrices_[size_t(band.first_row / spec_.rows)]->write_codes(own);
}

void Moe::route(float* logits, int row, const MoeOp& op) {
  float* const end = logits + choices_.size();
  const float row_max = *std::max_element(logits, end);
  float all = 0, chosen = 0;
  for (float* odds = logits; odds != end; ++odds) {
    *odds = std::exp(*odds - row_max);
    all += *odds;
  }

  Choice* made[kMaxChosenExperts];
  for (int place = 0; place < op.top_k; ++place) {
    // Whatever NaN compares as, this finds an expert that has not been chosen.
    float* best = std::max_element(logits, end, [](float a, float b) { return b != -1 && (a == -1 || a < b); });
    made[place] = &choices_[size_t(best - logits)].emplace_back(Choice{row, *best});
    chosen += *best;
    *best = -1;
  }
  for (int place = 0; place < op.top_k; ++place) {
    made[place]->weight /= op.renormalize ? chosen : all;
  }
}

void Moe::run(RowSpan out, RowSpan in, const MoeOp& op) {
  const auto &gate_up = static_cast<const ExpertMatrices&>(*op.gate_up),
             &down = static_cast<const ExpertMatrices&>(*op.down);
  const int width = down.spec().rows, experts = down.spec().experts;
  matrix(*op.router).multiply(logits_.reshape(in.rows, experts), in, {});
  choices_.resize(size_t(experts));
  for (std::vector<Choice>& own : choices_) own.clear();
  for (int row = 0; row < in.rows; ++row) {
    route(logits_.span().row(row), row, op);
    std::fill_n(out.row(row), width, 0.0f);
  }

  // A row's outputs are added in the experts' order, whatever else is in the step.
  for (int expert = 0; expert < experts; ++expert) {
    const std::vector<Choice>& own = choices_[size_t(expert)];
    const int rows = int(own.size());
    const RowSpan inputs = inputs_.reshape(rows, width), outputs = outputs_.reshape(rows, width);
    const RowSpan expanded = expanded_.reshape(rows, down.spec().columns);
    for (int row = 0; row < rows; ++row) std::copy_n(in.row(own[row].row), width, inputs.row(row));
    gate_up[expert].multiply(expanded, inputs, {nullptr, op.activation});
    down[expert].multiply(outputs, expanded, {});
    for (int row = 0; row < rows; ++row) {
      float* mixed = out.row(own[row].row);
      const float *output = outputs.row(row), weight = own[row].weight;
      for (int at = 0; at < width; ++at) mixed[at] += weight * output[at];
    }
  }
}

}  // namespace lb::cpu
