#include "cuda/attention_plan.h"

#include <algorithm>
#include <stdexcept>

#include "graph/numbers.h"

namespace lb::cuda {
namespace {

// Decodes are split until they fill the GPU once, but not so finely that starting and merging cost more than reading.
// Long ones are split further, into several waves, so that the last and partly empty wave is a small share of the time.
constexpr int64_t kShortestSplit = 128, kLongSplit = 512;
constexpr int kMaxWaves = 4, kMaxSplits = 64;
// A chunk with so few queries, such as a few draft tokens, would leave most warps of a prefill tile idle.
constexpr int kMaxDecodeTilesPerChunk = 2;

// A task that was cut off would leave stale outputs, and nothing would show it.
void pad(std::vector<AttentionTask>& tasks, int length) {
  if (tasks.size() > size_t(length)) throw std::logic_error("a step has more attention tasks than its CUDA graph");
  tasks.resize(size_t(length));
}

}  // namespace

AttentionPlan::AttentionPlan(const Config& config, int cache_group, AttentionGeometry geometry)
    : config_(config),
      group_index_(cache_group),
      group_(config.cache_groups[cache_group]),
      geometry_(geometry),
      tasks_per_decode_(ceil_div(group_.gqa_ratio(), kDecodeQueries)),
      decodes_per_wave_(std::max(geometry.resident_decodes / group_.kv_head_count, 1)),
      prefills_per_wave_(std::max(geometry.resident_prefills / group_.kv_head_count, 1)) {}

void AttentionPlan::build(const std::vector<DeviceChunk>& chunks, int padded_rows) {
  prefills.clear();
  decodes.clear();
  merges.clear();
  partials_ = 0;
  const auto add = [&](const int32_t* table, int first_row, int start, int length) {
    const int queries = length * group_.gqa_ratio();
    const bool is_decode = padded_rows > 0 || length == 1 || queries <= kMaxDecodeTilesPerChunk * kDecodeQueries;
    const int most = is_decode ? kDecodeQueries : geometry_.prefill_queries;
    for (int first = 0; first < queries; first += most) {
      (is_decode ? decodes : prefills)
          .push_back({table, first_row, start, first, std::min(most, queries - first), 0, 1, 0});
    }
  };
  for (const DeviceChunk& chunk : chunks) {
    add(chunk.block_tables + size_t(group_index_) * chunk.table_length, chunk.first_row, chunk.start, chunk.length);
  }
  const int rows = chunks.empty() ? 0 : chunks.back().first_row + chunks.back().length;
  for (int row = rows; row < padded_rows; ++row) add(nullptr, row, -1, 1);
  split_decodes();
  split_prefills();

  // Longest first: thread blocks start in order, and a long one that started last would leave the GPU idle.
  for (std::vector<AttentionTask>* tasks : {&prefills, &decodes}) {
    std::sort(tasks->begin(), tasks->end(), [&](const AttentionTask& a, const AttentionTask& b) {
      return int64_t{keys_seen(a)} * b.split_count > int64_t{keys_seen(b)} * a.split_count;
    });
  }
  if (padded_rows > 0) {
    pad(decodes, max_decodes(padded_rows));
    pad(merges, max_merges(padded_rows));
  }
}

int AttentionPlan::keys_seen(const AttentionTask& task) const {
  return std::min(task.start + 1 + task.first_query / group_.gqa_ratio(), group_.window);
}

int64_t AttentionPlan::keys_seen(const std::vector<AttentionTask>& tasks) const {
  int64_t keys = 0;
  for (const AttentionTask& task : tasks) keys += keys_seen(task);
  return keys;
}

void AttentionPlan::split(std::vector<AttentionTask>& tasks, size_t index, int count) {
  if (count <= 1) return;
  AttentionTask task = tasks[index];
  task.split_count = std::min(count, kMaxSplits);
  task.first_partial = partials_;
  partials_ += task.split_count * task.query_count;
  for (int first = 0, most = merge_queries(group_.gqa_ratio()); first < task.query_count; first += most) {
    AttentionTask& merge = merges.emplace_back(task);
    merge.first_query += first;
    merge.query_count = std::min(most, task.query_count - first);
    merge.first_partial += first * task.split_count;
  }
  tasks[index] = task;
  while (++task.split < task.split_count) tasks.push_back(task);
}

void AttentionPlan::split_decodes() {
  const int64_t keys = keys_seen(decodes);
  const int split_keys = int(std::max({kShortestSplit, std::min(ceil_div(keys, decodes_per_wave_), kLongSplit),
                                       ceil_div(keys, kMaxWaves * decodes_per_wave_)}));
  for (size_t index = 0, whole = decodes.size(); index < whole; ++index)
    split(decodes, index, ceil_div(keys_seen(decodes[index]), split_keys));
}

// A short chunk after a long prefix has too few tasks to fill the GPU. A prefill's partial results are large, so its
// splits are long, and rounding their number down keeps them all within one wave.
void AttentionPlan::split_prefills() {
  const int64_t split_keys = std::max(kLongSplit, ceil_div(keys_seen(prefills), prefills_per_wave_));
  for (size_t index = 0, whole = prefills.size(); index < whole; ++index)
    split(prefills, index, int(keys_seen(prefills[index]) / split_keys));
}

// Splitting adds at most one task for each `split_keys` keys, and `split_keys` keeps that within kMaxWaves waves.
int AttentionPlan::max_decodes(int rows) const {
  const int whole = rows * tasks_per_decode_;
  return std::min(whole * kMaxSplits, whole + kMaxWaves * decodes_per_wave_);
}

// A merge takes up to a token's queries. Unless those divide a tile, each full tile of a chunk can add a short merge.
int AttentionPlan::max_merges(int rows) const {
  const int queries = merge_queries(group_.gqa_ratio()), per_task = ceil_div(kDecodeQueries, queries);
  const int short_merges = kDecodeQueries % queries == 0 ? 0 : rows * queries / kDecodeQueries;
  return std::min(rows * tasks_per_decode_ + short_merges, kMaxWaves * decodes_per_wave_ * per_task);
}

// Fewer than kMaxWaves waves of decodes are split, and splitting them adds fewer than as many again.
size_t AttentionPlan::max_partials() const {
  return size_t(2 * kMaxWaves * decodes_per_wave_) * kDecodeQueries +
         size_t(prefills_per_wave_) * geometry_.prefill_queries;
}

size_t AttentionPlan::max_tasks() const {
  const int chunks = config_.max_sequences, samples = config_.max_samples;
  const size_t whole_prefills =
      size_t(config_.max_step_tokens) * group_.gqa_ratio() / geometry_.prefill_queries + chunks;
  const size_t all_merges = max_partials() / 2;  // each has at least two
  return whole_prefills + prefills_per_wave_ + max_decodes(kMaxDecodeTilesPerChunk * chunks) + all_merges +
         max_decodes(samples) + max_merges(samples);
}

}  // namespace lb::cuda
