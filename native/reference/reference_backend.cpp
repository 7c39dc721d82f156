#include "reference/reference_backend.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>

#include "graph/numbers.h"
#include "reference/sampling.h"

namespace lb::reference {
namespace {

using Values = std::vector<float>;
using Table = std::vector<Values>;

float rounded_to(int format, float value) {
  if (format == LB_BF16) return widen(narrow_to_bf16(value));
  return format == LB_F16 ? widen(narrow(value)) : value;
}

double dot(const float* a, const float* b, size_t size) {
  double sum = 0;
  for (size_t at = 0; at < size; ++at) sum += double(a[at]) * b[at];
  return sum;
}

void round_to_codes(float* head, int size, int bits) {
  const CacheScale scale(head, size, bits);
  uint8_t codes[kMaxHeadSize];
  scale.encode(head, size, codes);
  for (int at = 0; at < size; ++at) head[at] = float(codes[at]) * widen(scale.scale) + widen(scale.zero);
}

struct Matrix final : Weight {
  Matrix(int row_count, int columns, MatrixKind of_kind = {}, int packed_group = 0)
      : rows(size_t(row_count * std::max(of_kind.experts, 1)), Values(size_t(columns))),
        kind(of_kind),
        group_size(packed_group) {}

  void write(const lb_slab& slab, const void* data) override {
    for (int row = 0; row < slab.rows; ++row) {
      Values& values = rows[slab.first_row + row];
      widen_row(slab, data, row, values.data());
      if (kind.bits != 8) continue;
      std::vector<int8_t> codes(values.size());
      const float scale = round_to_int8(values.data(), slab.columns, codes.data());
      for (size_t at = 0; at < values.size(); ++at) values[at] = float(codes[at]) * scale;
    }
  }

  void write_codes(const Int4Rows& band) override {
    for (int row = 0; row < band.rows; ++row) {
      Values& values = rows[band.first_row + row];
      for (int column = 0; column < int(values.size()); ++column) {
        const int code = band.word(row, column / 8) >> column % 8 * 4 & 15, group = column / group_size;
        values[band.order ? band.order[column] : column] = float(code - band.zero(row, group)) * band.scale(row, group);
      }
    }
  }

  Table rows;
  MatrixKind kind;
  int group_size;
};

struct Rows final : Activations {
  explicit Rows(int columns) : width(columns) {}

  void assign(const Values& values) override {
    rows.clear();
    for (auto first = values.begin(); first != values.end(); first += width) rows.emplace_back(first, first + width);
  }

  Values values() const override {
    Values all;
    for (const Values& row : rows) all.insert(all.end(), row.begin(), row.end());
    return all;
  }

  int width;
  Table rows;
};

const Matrix& matrix(const Weight& weight) { return static_cast<const Matrix&>(weight); }
float element(const Weight* vector, size_t at) { return vector ? matrix(*vector).rows[at][0] : 0; }
Table& table(Activations& activations) { return static_cast<Rows&>(activations).rows; }
const Table& table(const Activations& activations) { return static_cast<const Rows&>(activations).rows; }

void normalize(float* values, size_t size, Affine norm, float epsilon) {
  const double mean = norm.bias ? std::accumulate(values, values + size, 0.0) / double(size) : 0;
  double variance = 0;
  for (size_t at = 0; at < size; ++at) variance += (values[at] - mean) * (values[at] - mean) / double(size);
  for (size_t at = 0; at < size; ++at) {
    values[at] =
        float((values[at] - mean) / std::sqrt(variance + epsilon) * element(norm.weight, at) + element(norm.bias, at));
  }
}

float activate(double x, int activation) {
  if (activation == LB_SILU) return float(x / (1 + std::exp(-x)));
  return float(0.5 * x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))));
}

class ReferenceBackend final : public Backend {
 public:
  explicit ReferenceBackend(const Config& config) : config_(config) {}

  std::unique_ptr<Weight> make_matrix(int rows, int columns, MatrixKind kind) override {
    return std::make_unique<Matrix>(rows, columns, kind, config_.packed_group);
  }

  std::unique_ptr<Weight> make_vector(int size) override { return std::make_unique<Matrix>(size, 1); }

  std::unique_ptr<Activations> make_activations(int width) override { return std::make_unique<Rows>(width); }

  void allocate_cache(int) override {}

  bool begin_step(const Step& step) override {
    step_ = &step;
    for (lb_block_copy copy : step.copies) blocks_[copy.to] = blocks_[copy.from];
    return true;
  }

  void end_step() override {}

  void embed(Activations& out, const Weight& tokens, const Weight* positions) override {
    table(out).clear();
    for (const Row& row : step_->rows) {
      Values values = matrix(tokens).rows[token_of(row)];
      for (size_t at = 0; at < values.size(); ++at) {
        if (row.embedding) values[at] = row.embedding[at];
        if (positions) values[at] += matrix(*positions).rows[row.position][at];
      }
      table(out).push_back(values);
    }
  }

  void add_and_norm(Activations& out, Activations& residual, const Activations* delta, Affine norm) override {
    Table& sums = table(residual);
    for (size_t row = 0; delta && row < sums.size(); ++row) {
      for (size_t at = 0; at < sums[row].size(); ++at) sums[row][at] += table(*delta)[row][at];
    }
    table(out) = sums;
    for (Values& row : table(out)) normalize(row.data(), row.size(), norm, config_.norm_epsilon);
  }

  void project(Activations& out, const Activations& in, Affine linear) override {
    table(out).clear();
    for (const Values& input : table(in)) table(out).push_back(multiply(input, linear));
  }

  void moe(Activations& out, const Activations& in, const Experts& experts) override {
    table(out).clear();
    for (const Values& input : table(in)) {
      const Values logits = multiply(input, {&experts.router});
      std::vector<int> ranked(logits.size());
      std::iota(ranked.begin(), ranked.end(), 0);
      std::stable_sort(ranked.begin(), ranked.end(), [&](int a, int b) { return logits[a] > logits[b]; });
      const auto odds = [&](int place) { return std::exp(double(logits[ranked[place]]) - logits[ranked[0]]); };
      const int counted = config_.renormalize_experts ? config_.experts_per_token : config_.expert_count;
      double total = 0;
      for (int place = 0; place < counted; ++place) total += odds(place);

      Values mixed(input.size());
      for (int place = 0; place < config_.experts_per_token; ++place) {
        const Values own = multiply(multiply(input, {&experts.up}, ranked[place]), {&experts.down}, ranked[place]);
        for (size_t at = 0; at < mixed.size(); ++at) mixed[at] += float(odds(place) / total * own[at]);
      }
      table(out).push_back(mixed);
    }
  }

  void all_reduce(Activations&) override { throw std::logic_error("the reference has one rank"); }

  void rope_and_cache(Activations& qkv, int layer, const Weight* query_norm, const Weight* key_norm) override {
    for (size_t index = 0; index < step_->rows.size(); ++index) {
      const Row& row = step_->rows[index];
      Values& values = table(qkv)[index];
      for (int head = 0; head < config_.head_count + config_.kv_head_count; ++head) {
        float* part = &values[head * config_.head_size];
        const Weight* norm = head < config_.head_count ? query_norm : key_norm;
        if (norm) normalize(part, size_t(config_.head_size), {norm, nullptr}, config_.norm_epsilon);
        if (config_.uses_rope()) rotate(part, row);
      }
      Values& cached = slot(step_->chunks[row.chunk], layer, row.position);
      cached.assign(values.begin() + config_.query_width(), values.end());
      if (config_.cache_bits == 0) {
        for (float& value : cached) value = rounded_to(config_.cache_format, value);
        continue;
      }
      for (int head = 0; head < 2 * config_.kv_head_count; ++head) {
        round_to_codes(&cached[head * config_.head_size], config_.head_size, config_.cache_bits);
      }
    }
  }

  void attend(Activations& out, const Activations& qkv, int layer) override {
    const int size = config_.head_size;
    table(out).assign(step_->rows.size(), Values(size_t(config_.query_width())));
    for (size_t index = 0; index < step_->rows.size(); ++index) {
      const Row& row = step_->rows[index];
      std::vector<const float*> seen;
      for (int position = std::max(0, row.position + 1 - config_.windows[layer]); position <= row.position;
           ++position) {
        seen.push_back(slot(step_->chunks[row.chunk], layer, position).data());
      }
      for (int head = 0; head < config_.head_count; ++head) {
        const int key = head / config_.group_size() * size, value = config_.kv_width() + key;
        std::vector<double> scores;
        for (const float* cached : seen) {
          scores.push_back(dot(&table(qkv)[index][head * size], cached + key, size_t(size)) / std::sqrt(size));
        }
        const double peak = *std::max_element(scores.begin(), scores.end());
        for (double& score : scores) score = std::exp(score - peak);
        const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
        for (int at = 0; at < size; ++at) {
          double sum = 0;
          for (size_t token = 0; token < seen.size(); ++token) sum += scores[token] * seen[token][value + at];
          table(out)[index][head * size + at] = float(sum / total);
        }
      }
    }
  }

  void select_sampled_rows(Activations& rows) override {
    Table kept;
    for (const SampleRequest& request : step_->samples) kept.push_back(table(rows)[step_->last_row(request)]);
    table(rows) = kept;
  }

  void sample(const Activations& hidden, const Weight& head) override {
    Rows logits(config_.vocab_size);
    project(logits, hidden, {&head, nullptr});
    std::vector<int> samples;
    auto& results = uncollected_.emplace_back();
    for (const SampleRequest& request : step_->samples) {
      const auto own =
          reference::sample(logits.rows[samples.size()], request, token_of(step_->rows[step_->last_row(request)]));
      results.insert(results.end(), own.begin(), own.end());
      samples.push_back(own[0].token);
    }
    last_samples_ = samples;
  }

  double collect(lb_token_value* results) override {
    std::copy(uncollected_.front().begin(), uncollected_.front().end(), results);
    uncollected_.pop_front();
    return 0;
  }

 private:
  Values multiply(const Values& input, Affine linear, int expert = 0) const {
    const Matrix& weights = matrix(*linear.weight);
    const Epilogue epilogue = weights.kind.epilogue;
    const size_t rows = weights.rows.size() / size_t(std::max(weights.kind.experts, 1));
    const auto product = [&](size_t row) {
      const Values& own = weights.rows[size_t(expert) * rows + row];
      return dot(input.data(), own.data(), input.size()) + element(linear.bias, row);
    };
    const bool gated = epilogue == Epilogue::kGatedActivation;
    Values output(gated ? rows / 2 : rows);
    for (size_t at = 0; at < output.size(); ++at) {
      output[at] = epilogue == Epilogue::kNone ? float(product(at)) : activate(product(at), config_.activation);
      if (gated) output[at] *= float(product(output.size() + at));
    }
    return output;
  }

  int token_of(const Row& row) const {
    const Chunk& chunk = step_->chunks[row.chunk];
    const bool carried = chunk.carried_sample != LB_NONE && row.position == chunk.start + chunk.length - 1;
    return carried ? std::max(last_samples_[chunk.carried_sample], 0) : row.token;
  }

  void rotate(float* head, const Row& row) const {
    const int half = config_.head_size / 2;
    for (int at = 0; at < half; ++at) {
      const float scale = rope_frequency_scale(row.rope_theta_scale, at, config_.head_size);
      const double angle = float(row.position) * (config_.rope_frequencies[at] * scale);
      const double x = head[at] * config_.rope_scale, y = head[half + at] * config_.rope_scale;
      head[at] = float(x * std::cos(angle) - y * std::sin(angle));
      head[half + at] = float(y * std::cos(angle) + x * std::sin(angle));
    }
  }

  // One token's keys, then its values.
  Values& slot(const Chunk& chunk, int layer, int position) {
    return blocks_[chunk.blocks[position / config_.block_size]][{layer, position % config_.block_size}];
  }

  const Config& config_;
  const Step* step_ = nullptr;
  std::map<int, std::map<std::pair<int, int>, Values>> blocks_;
  std::vector<int> last_samples_;
  std::deque<std::vector<lb_token_value>> uncollected_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Config& config) { return std::make_unique<ReferenceBackend>(config); }

}  // namespace lb::reference
