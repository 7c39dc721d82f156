#include "cpu/sampler.h"

#include <algorithm>
#include <cfloat>

#include "cpu/simd.h"

namespace lb::cpu {
namespace {

constexpr int kStride = 4 * kLanes;  // four running results hide an operation's latency

// NaN if any value is.
float max_of(const float* values, int padded_size) {
  Vec maxima[4];
  std::fill_n(maxima, 4, splat(-INFINITY));
  Bits unordered{};
  for (int at = 0; at < padded_size; at += kStride) {
    LB_UNROLL
    for (int part = 0; part < 4; ++part) {
      const Vec value = load(values + at + part * kLanes);
      maxima[part] = max(value, maxima[part]);
      unordered |= value != value;
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (unordered[lane]) return NAN;
  }
  return max_lane(max(max(maxima[0], maxima[1]), max(maxima[2], maxima[3])));
}

// Of a block of kStride values.
bool any_at_least(const float* block, float floor) {
  const auto part = [block](int index) { return load(block + index * kLanes); };
  return max_lane(max(max(part(0), part(1)), max(part(2), part(3)))) >= floor;
}

int first_at_max(const float* values, float row_max) {
  int at = 0;
  while (!any_at_least(values + at, row_max)) at += kStride;
  while (values[at] != row_max) ++at;
  return at;
}

// The last word may reach past the vocabulary, so its tokens are taken one by one.
void apply_bitmask(float* logits, const uint32_t* bitmask, int vocab_size) {
  Bits lane_bits;
  for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1 << lane;
  int token = 0;
  for (; token + kLanes <= vocab_size; token += kLanes) {
    const Bits allowed = lane_bits & int32_t(bitmask[token / 32] >> token % 32);
    store(logits + token, allowed != 0 ? load(logits + token) : splat(-INFINITY));
  }
  for (; token < vocab_size; ++token) {
    if (!(bitmask[token / 32] >> token % 32 & 1)) logits[token] = -INFINITY;
  }
}

template <class Term>
float sum_of(const float* values, int padded_size, Term term) {
  Vec sums[4] = {};
  for (int at = 0; at < padded_size; at += kStride) {
    LB_UNROLL
    for (int part = 0; part < 4; ++part) sums[part] += term(load(values + at + part * kLanes));
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The largest weight w such that weights of w and above hold `share` of the total. Positive floats are ordered as
// their bits are, so 30 passes find it, where sorting a flat distribution would cost more than the forward pass.
float nucleus_floor(const float* weights, int padded_size, float share) {
  const auto mass_from = [&](float floor) {
    return sum_of(weights, padded_size, [floor](Vec weight) { return weight >= splat(floor) ? weight : Vec{}; });
  };
  const float wanted = share * mass_from(0);
  uint32_t low = 0, high = bit_cast<uint32_t>(1.0f);
  while (low < high) {
    const uint32_t middle = (low + high + 1) / 2;
    if (mass_from(bit_cast<float>(middle)) >= wanted) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return bit_cast<float>(low);
}

// The index at which the masses add up to more than `target`, which is left with what remains of it there. Where
// rounding leaves them short, it is the last index that has any mass.
template <class Mass>
int find_by_mass(int count, double& target, Mass mass) {
  int last = 0;
  for (int at = 0; at < count; ++at) {
    if (mass(at) == 0) continue;
    if (mass(at) > target) return at;
    target -= mass(at);
    last = at;
  }
  target = INFINITY;
  return last;
}

}  // namespace

Sampler::Sampler(int vocab_size)
    : vocab_size_(vocab_size),
      padded_size_(round_up(vocab_size, kStride)),
      raw_(size_t(vocab_size)),
      weights_(size_t(padded_size_)),
      block_sums_(size_t(padded_size_ / kStride)),
      block_starts_(block_sums_.size()),
      occurrences_(size_t(vocab_size)),
      heap_(size_t(vocab_size)) {}

void Sampler::sample(float* logits, const SampleRequest& request, int last_token, lb_token_value* results) {
  std::fill(logits + vocab_size_, logits + padded_size_, -INFINITY);
  if (request.logprobs == LB_NONE) {
    results[0] = {choose(logits, request, last_token), 0};
    return;
  }
  const float row_max = max_of(logits, padded_size_);
  if (!std::isfinite(row_max)) {
    std::fill_n(results, 1 + request.logprobs, lb_token_value{LB_NONE, 0});
    return;
  }
  const float log_sum =
      std::log(sum_of(logits, padded_size_, [row_max](Vec logit) { return exp2((logit - row_max) * kLog2E); }));
  const auto logprob = [&](float logit) { return logit - row_max - log_sum; };
  if (request.scores_beam) {
    std::transform(logits, logits + vocab_size_, logits, logprob);
    return score_beam(logits, request, last_token, results);
  }
  const lb_token_value* top = largest(logits, request.logprobs);
  for (int rank = 0; rank < request.logprobs; ++rank) results[1 + rank] = {top[rank].token, logprob(top[rank].value)};
  std::copy_n(logits, vocab_size_, raw_.begin());
  const int token = choose(logits, request, last_token);
  results[0] = {token, token == LB_NONE ? 0 : logprob(raw_[size_t(token)])};
}

void Sampler::score_beam(float* logprobs, const SampleRequest& request, int last_token, lb_token_value* results) {
  const int token = choose(logprobs, request, last_token);
  if (token == LB_NONE) {
    std::fill_n(results, 1 + request.logprobs, lb_token_value{LB_NONE, 0});
    return;
  }
  results[0] = {token, logprobs[token]};
  std::copy_n(largest(logprobs, request.logprobs), request.logprobs, results + 1);
}

int Sampler::choose(float* logits, const SampleRequest& request, int last_token) {
  if (request.forced_token != LB_NONE) {
    return std::isfinite(max_of(logits, padded_size_)) ? request.forced_token : LB_NONE;
  }
  if (request.allowed) apply_bitmask(logits, request.allowed, vocab_size_);
  for (int bias = 0; bias < request.bias_count; ++bias)
    logits[request.biases[bias].token] += request.biases[bias].value;
  penalize(logits, request, last_token);
  const float row_max = max_of(logits, padded_size_);
  if (!std::isfinite(row_max)) return LB_NONE;
  return request.temperature == 0 || request.top_k == 1 ? first_at_max(logits, row_max)
                                                        : draw(logits, row_max, request);
}

void Sampler::penalize(float* logits, const SampleRequest& request, int last_token) {
  const auto token_at = [&](int at) { return at == request.history_length - 1 ? last_token : request.history[at]; };
  // Bit 0 marks a token as seen; the rest count it in the output.
  for (int at = 0; at < request.history_length; ++at) {
    int& occurrences = occurrences_[size_t(token_at(at))];
    occurrences = (occurrences | 1) + (at >= request.prompt_length ? 2 : 0);
  }
  for (int at = 0; at < request.history_length; ++at) {
    int& occurrences = occurrences_[size_t(token_at(at))];
    if (occurrences == 0) continue;
    float& logit = logits[token_at(at)];
    logit = logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty;
    if (occurrences > 1) logit -= request.frequency_penalty * float(occurrences / 2) + request.presence_penalty;
    occurrences = 0;
  }
}

// The likeliest first; of equals, the lowest id.
const lb_token_value* Sampler::largest(const float* logits, int count) {
  const auto likelier = [](lb_token_value a, lb_token_value b) {
    return a.value > b.value || (a.value == b.value && a.token < b.token);
  };
  lb_token_value* heap = heap_.data();
  if (count == 0) return heap;
  for (int token = 0; token < count; ++token) heap[token] = {token, logits[token]};
  std::make_heap(heap, heap + count, likelier);
  for (int token = count; token < vocab_size_; ++token) {
    if (logits[token] <= heap->value) continue;
    std::pop_heap(heap, heap + count, likelier);
    heap[count - 1] = {token, logits[token]};
    std::push_heap(heap, heap + count, likelier);
  }
  std::sort_heap(heap, heap + count, likelier);
  return heap;
}

int Sampler::draw(const float* logits, float row_max, const SampleRequest& request) {
  float floor = request.min_p > 0 ? row_max + request.temperature * std::log(request.min_p) : -FLT_MAX;
  if (request.top_k > 0 && request.top_k < vocab_size_) {
    floor = std::max(floor, largest(logits, request.top_k)[request.top_k - 1].value);
  }
  // Only blocks with a candidate are kept, so that top-p after top-k searches a few blocks and not the vocabulary.
  float* weights = weights_.data();
  int blocks = 0;
  for (int first = 0; first < padded_size_; first += kStride) {
    if (!any_at_least(logits + first, floor)) continue;
    for (int at = 0; at < kStride; at += kLanes) {
      const Vec logit = load(logits + first + at);
      store(weights + blocks * kStride + at,
            logit >= splat(floor) ? exp2((logit - row_max) / request.temperature * kLog2E) : Vec{});
    }
    block_starts_[size_t(blocks++)] = first;
  }
  const float least = request.top_p < 1 ? nucleus_floor(weights, blocks * kStride, request.top_p) : 0;
  const auto kept = [least](auto weight) { return weight >= least ? weight : decltype(weight){}; };

  // First the block of tokens, then the token in it.
  double total = 0;
  for (int block = 0; block < blocks; ++block)
    total += block_sums_[size_t(block)] = sum_of(weights + block * kStride, kStride, kept);
  double target = double(request.uniform) * total;
  const int block = find_by_mass(blocks, target, [&](int at) { return block_sums_[size_t(at)]; });
  const int offset = find_by_mass(kStride, target, [&](int at) { return kept(weights[block * kStride + at]); });
  return block_starts_[size_t(block)] + offset;
}

}  // namespace lb::cpu
