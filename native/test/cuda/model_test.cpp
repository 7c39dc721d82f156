#include <deque>

#include "reference/runner.h"
#include "test/cuda/support.h"
#include "test/layer_variants.h"

#ifdef LB_SHIM
#include <cuda_runtime.h>
#endif

using namespace lb;
using namespace lb::test;
using reference::Runner;

namespace {

constexpr int kVocab = 23;

// For log-probabilities, after the dozens of roundings in two layers.
float tolerance(int format) { return 12 * rounding(format); }

SmallModel model_of(int format, int sequences, SmallModel model = {}) {
  describe_case("format %d, LayerNorm %d, windows %d and %d", format, model.layer_norm, model.windows[0],
                model.windows[1]);
  model.vocab_size = kVocab;
  model.settings.max_sequences = model.settings.max_samples = sequences;
  return on_gpu(format, model);
}

// Sequences that join and leave a batch of changing size. Each step carries what samples it can from the one before.
// Biases settle every token, so back ends that round differently stay in step, and a penalty on the carried token
// changes the outcome if it goes to the stand-in.
std::vector<StepData> script(const SmallModel& model, const std::vector<int>& batch_sizes, int longest_prompt) {
  Random random(4);
  const int blocks_each = ceil_div(longest_prompt + int(batch_sizes.size()), 16);
  const std::vector<int32_t> tables = random.permutation(model.block_count);
  std::vector<std::vector<int32_t>> sequences;
  std::vector<StepData> steps;
  int previous_size = 0;
  for (int size : batch_sizes) {
    StepData& data = steps.emplace_back(model.new_step());
    for (int index = size - 1; index >= 0; --index) {
      if (size_t(size) > sequences.size()) sequences.resize(size_t(size));
      std::vector<int32_t>& sequence = sequences[index];
      const int start = std::max(int(sequence.size()) - 1, 0);
      if (sequence.empty()) sequence = random.ints(index == 0 ? longest_prompt : 1 + random.below(9), kVocab);
      const int last = sequence.back(), next = (last + 1 + random.below(kVocab - 1)) % kVocab;
      std::vector<int32_t> sent = sequence;
      if (index < previous_size) sent.back() = next;
      lb_chunk& chunk = data.add_chunk(sent, &tables.at(index * blocks_each), 16, start, int(sent.size()) - start,
                                       index == 1 ? 4 : 1);
      chunk.long_rope = index == 2;
      if (index < previous_size) chunk.carried_sample = previous_size - 1 - index;

      lb_sample_request request = greedy_sample(kVocab);
      request.bias_count = 2;
      data.biases.insert(data.biases.end(), {{last, 200}, {next, 100}});
      request.history_length = int(sent.size());
      request.prompt_length = request.history_length - 1;
      request.presence_penalty = 150;
      data.histories.insert(data.histories.end(), sent.begin(), sent.end());
      data.add_sample(request);
      sequence.push_back(next);
    }
    previous_size = size;
  }
  return steps;
}

// Each sample's chosen token, then its log-probabilities by token.
Values play(Runner& runner, const std::vector<StepData>& steps, size_t in_flight) {
  Values all;
  std::deque<int> uncollected;
  const auto collect = [&] {
    std::vector<lb_token_value> results(size_t(uncollected.front()));
    uncollected.pop_front();
    CHECK(runner.backend->collect(results.data()) >= 0);
    for (auto request = results.begin(); request != results.end(); request += 1 + kVocab) {
      CHECK(request->token != LB_NONE);
      all.push_back(float(request->token));
      const size_t first = all.size();
      all.resize(first + kVocab, NAN);
      for (int rank = 1; rank <= kVocab; ++rank) all.at(first + request[rank].token) = request[rank].value;
    }
  };
  for (StepData data : steps) {  // a copy, since the engine may keep no pointer into a step
    runner.step.read(data.view(), runner.config, runner.model.decoder_inputs(), int(runner.step.samples.size()));
    runner.model.begin(runner.step);
    runner.model.forward(nullptr);
    runner.model.sample();
    uncollected.push_back(runner.step.result_count);
    if (uncollected.size() == in_flight) collect();
  }
  while (!uncollected.empty()) collect();
  return all;
}

Values play(MakeBackend make, const SmallModel& model, const std::vector<StepData>& steps, size_t in_flight = 2) {
  Runner runner(make, model);
  return play(runner, steps, in_flight);
}

void check_steps(const SmallModel& model, const std::vector<StepData>& steps) {
  CHECK(agrees(tolerance(model.weight_format), [&](MakeBackend make) { return play(make, model, steps); }));
}

StepData chunk_of(const std::vector<int32_t>& table, int start, int length, bool sampled = true) {
  StepData data;
  data.add_chunk(Random(8).ints(start + length, kVocab), table.data(), 16, start, length);
  if (sampled) data.add_sample(greedy_sample(kVocab));
  return data;
}

}  // namespace

TEST(a_ragged_step_of_each_model_agrees) {
  for (const SmallModel& variant : model_variants()) {
    for (int format : kFormats) {
      SmallModel model = model_of(format, 6, variant);
      model.settings.cuda_graphs = false;
      CHECK(
          agrees(tolerance(format), [&](MakeBackend make) { return Runner(make, model).run(ragged_step(model, 6)); }));
    }
  }
}

TEST(cuda_graphs_and_steps_in_flight_agree_with_the_plain_loop) {
  int turn = 0;
  for (const SmallModel& variant : model_variants()) {
    const int format = kFormats[turn++ % 2];
    SmallModel model = model_of(format, 10, variant);
    // Long enough for a decode to be split, where the model has so many positions.
    const auto steps = script(model, {2, 1, 2, 10, 9, 3, 10, 5, 1}, model.learned_positions ? 14 : 126);
    const Values fast = play(lb::make_backend, model, steps);
    CHECK(close(fast, play(reference::make_backend, model, steps), tolerance(format)));
    model.settings.cuda_graphs = false;
    const Values plain = play(lb::make_backend, model, steps, 1);
#ifdef LB_SHIM
    CHECK(same_bits(fast, plain));
#else
    CHECK(close(fast, plain, tolerance(format)));  // padding a batch can change cuBLASLt's algorithm
#endif
  }
}

// Batches of 3 and 5 are padded, and the sequences that they leave out go on later from the state that they had.
TEST(cuda_graphs_of_every_kind_of_layer_agree_with_the_reference) {
  for (SmallModel variant : layer_variants()) {
    const SmallModel model = model_of(LB_F16, 6, variant);
    check_steps(model, script(model, {6, 3, 5, 6, 1}, 20));
  }
}

TEST(samples_are_carried_between_steps_of_more_samples_than_one_batch_of_logits) {
  SmallModel model = model_of(LB_F16, 259);
  model.layer_count = 1;
  model.settings.cuda_graphs = false;
  model.block_count = 259;
  check_steps(model, script(model, {259, 259}, 9));
}

TEST(a_step_without_samples_still_fills_the_cache) {
  check_steps(model_of(LB_F16, 2),
              {chunk_of({5, 0, 9}, 0, 38, false), chunk_of({5, 0, 9}, 38, 1, false), chunk_of({5, 0, 9}, 39, 1)});
}

TEST(a_chunk_reads_blocks_that_an_earlier_one_of_its_step_writes) {
  const std::vector<int32_t> table{5, 0, 9};
  StepData data = chunk_of(table, 0, 32, false);
  data.add_chunk(Random(8).ints(40, kVocab), table.data(), 16, 32, 8);
  data.add_sample(greedy_sample(kVocab));
  check_steps(model_of(LB_F16, 2), {data});
}

TEST(block_copies_come_first_and_in_order) {
  for (int format : kFormats) {
    SmallModel model = model_of(format, 2);
    model.head_size = 80;  // a block of the cache is then no whole number of thread blocks
    StepData decode = chunk_of({5, 0, 7}, 39, 1), prefill = chunk_of({5, 159, 8}, 38, 4);
    decode.copies = {{9, 8}, {8, 7}};
    prefill.copies = {{0, 159}};
    check_steps(model, {chunk_of({5, 0, 9}, 0, 39), decode, prefill});
  }
}

TEST(a_step_whose_lists_outgrow_their_buffers_leaves_the_one_before_it_whole) {
  SmallModel model = model_of(LB_F16, 1);
  model.settings.max_positions = 48;
  StepData embedded = chunk_of({5, 0, 9}, 4, 30);
  embedded.embed(0, 29, Random(1).values(29 * model.hidden_size, 1));
  StepData single = chunk_of({5, 0, 9}, 34, 1);
  single.embed(0, 1, embedded.embeddings);
  single.samples[0].bitmask = single.bitmask_count++;
  single.bitmasks = {1 << 9};
  check_steps(model, {chunk_of({5}, 0, 3), chunk_of({5}, 3, 1), embedded, single, chunk_of({5, 0, 9}, 35, 1)});
}

TEST(a_step_too_large_for_the_workspace_is_refused_and_does_no_harm) {
  SmallModel model = model_of(LB_F16, 2);
  model.settings.max_step_tokens = 100;
  Runner runner(lb::make_backend, model);
  StepData three_chunks = ragged_step(model, 3);
  three_chunks.samples.clear();
  // Too many tokens, too many chunks, and too many samples.
  for (const StepData& data : {chunk_of({0, 1, 2, 3, 4, 5, 6}, 0, 101), three_chunks, ragged_step(model, 2)}) {
    bool refused = false;
    try {
      runner.run(data);
    } catch (const std::invalid_argument&) {
      refused = true;
    }
    CHECK(refused);
  }
  const StepData full = chunk_of({0, 1, 2, 3, 4, 5, 6}, 0, 100);
  CHECK(close(runner.run(full), Runner(reference::make_backend, model).run(full), tolerance(LB_F16)));
}

// Seven rows are padded to eight. The long sequence's keys are split. In the last step a tile of 16 queries ends inside
// a token's three heads, so there are more merge tasks than rows.
TEST(drafts_are_verified_in_a_cuda_graph) {
  SmallModel hybrid;
  hybrid.state = {1, 1, 2, 32, 32, 4};
  for (const SmallModel& variant : {SmallModel{}, hybrid}) {
    const SmallModel model = model_of(LB_F16, 8, variant);
    const std::vector<int32_t> long_table{5, 0, 9, 1, 2, 3, 4, 6, 7}, short_table{8};
    const auto add_chunk = [](StepData& data, const std::vector<int32_t>& table, int start, int length, int samples) {
      data.add_chunk(Random(unsigned(start)).ints(start + length, kVocab), table.data(), 16, start, length);
      for (int back = samples - 1; back >= 0; --back) {
        lb_sample_request request = greedy_sample(kVocab);
        request.forced_token = back;
        data.add_sample(request, back);
      }
    };
    std::vector<StepData> steps(4, model.new_step());
    add_chunk(steps[0], long_table, 0, 130, 0);
    add_chunk(steps[1], long_table, 130, 6, 6);
    add_chunk(steps[1], short_table, 0, 1, 1);
    add_chunk(steps[2], long_table, 132, 2, 2);
    add_chunk(steps[3], long_table, 134, 8, 8);
#ifdef LB_SHIM
    const long before = shim::counts().graph_launches;
#endif
    check_steps(model, steps);
#ifdef LB_SHIM
    CHECK(shim::counts().graph_launches == before + 3);
#endif
  }
}

TEST(cache_groups_of_different_formats_and_sizes_share_one_pool) {
  for (int second_format : {LB_F16, LB_INT8}) {
    SmallModel model = model_of(LB_F16, 1);
    model.second_head_size = 48;
    model.windows[1] = 20;
    Config config = model.config();
    config.cache_groups[0].layer_count = 5;  // so the group with the smaller layers has the larger blocks
    config.cache_groups[1].format = second_format;
    const std::vector<int32_t> tokens(64);
    // The groups' blocks alternate, and the decode's second table starts with two freed entries.
    StepData prompt, decode;
    prompt.add_chunk(tokens, std::vector<int32_t>(4).data(), 16, 0, 60);
    prompt.block_tables = {0, 2, 4, 6, 1, 3, 5, 7};
    decode.add_chunk(tokens, std::vector<int32_t>(4).data(), 16, 59, 1);
    decode.block_tables = {0, 2, 4, 9, LB_NONE, LB_NONE, 5, 8};
    decode.copies = {{6, 9}, {7, 8}};
    const CacheLayer layers[] = {{1, 0}, {0, 0}, {0, 4}};
    CHECK(agrees(16 * rounding(LB_F16), [&](MakeBackend make) {
      const auto backend = start(make, config);
      Random random(1);
      Values outputs;
      for (const StepData* data : {&prompt, &decode}) {
        Step step;
        step.read(data->view(), config, {model.hidden_size}, 0);
        backend->begin_step(step);
        for (CacheLayer layer : layers) {
          const CacheGroup& group = config.cache_groups[layer.group];
          const auto qkv = backend->make_activations(group.qkv_width()),
                     out = backend->make_activations(group.query_width());
          qkv->assign(random.weights(int(step.rows.size()) * group.qkv_width(), 2));
          if (data == &prompt) backend->rope_and_cache({qkv.get(), layer});
          backend->attention({out.get(), qkv.get(), layer, 0.2});
          for (float value : out->values()) outputs.push_back(value);
        }
      }
      return outputs;
    }));
  }
}

TEST(formats_that_a_gpu_lacks_are_refused_by_name_at_load) {
  const auto refusal = [](int dtype, int weight_format, int cache_format, int head_format = LB_NONE) -> std::string {
    SmallModel model;
    model.hidden_size = model.intermediate_size = 64;
    model.tied_head = false;
    model.settings.dtype = dtype;
    model.settings.cuda_graphs = false;
    model.weight_format = weight_format;
    model.cache_format = cache_format;
    ModelData data(model);
    if (head_format != LB_NONE) data.weights[size_t(data.ops.back().params.sample.head)].format = head_format;
    const lb_model view = data.view();
    lb_engine* engine = nullptr;
    if (lb_create(&model.settings, &view, &engine) != LB_OK) return lb_last_error();
    for (const auto& [slab, values] : data.random_weights())
      CHECK(lb_write_weight(engine, &slab, values.data()) == LB_OK);
    const int status = lb_allocate_cache(engine, 1, 0);
    lb_destroy(engine);
    return status == LB_OK ? "" : lb_last_error();
  };
  CHECK(refusal(LB_F16, LB_F16, LB_INT4).empty());
  CHECK(refusal(LB_F32, LB_F32, LB_F32) == "on a GPU, the dtype must be f16 or bf16");
  CHECK(refusal(LB_F16, LB_BF16, LB_F16) == "on a GPU, a weight must be quantized or in the dtype");
  CHECK(refusal(LB_F16, LB_F16, LB_F32) == "on a GPU, the KV cache must be quantized or in the dtype");
  CHECK(refusal(LB_F16, LB_INT8, LB_F16) == "on a GPU, an embedding cannot be quantized");
  CHECK(refusal(LB_F16, LB_F16, LB_F16, LB_INT8) == "on a GPU, the LM head cannot be quantized");
}

TEST(the_self_check_passes) {
  const Setting hopper("LLMBENCH_SHIM_CAPABILITY", 90);
  for (int format : kFormats) {
    for (int head_size : {64, 128, 512, 576, int{LB_CHECK_GATED_DELTA}, int{LB_CHECK_FP8_GEMM}}) {
      if (head_size == LB_CHECK_FP8_GEMM && !has_fp8_gemms()) continue;
      const int status = lb_self_check(format, head_size);
      describe_case("%s", lb_last_error());
      CHECK(status == LB_OK);
    }
  }
}

#ifdef LB_SHIM
TEST(the_self_check_notices_wrong_gemms) {
  const Setting wrong("LLMBENCH_SHIM_WRONG_GEMMS", 1);
  CHECK(lb_self_check(LB_BF16, 64) == LB_FAILED && std::strstr(lb_last_error(), "in the reference kernels"));
}

TEST(the_self_check_notices_wrong_or_missing_fp8_gemms) {
  const Setting ampere("LLMBENCH_SHIM_CAPABILITY", 86);
  CHECK(lb_self_check(LB_BF16, LB_CHECK_FP8_GEMM) == LB_FAILED && std::strstr(lb_last_error(), "not supported"));
  const Setting hopper("LLMBENCH_SHIM_CAPABILITY", 90);
  const Setting wrong("LLMBENCH_SHIM_WRONG_GEMMS", 8);
  CHECK(lb_self_check(LB_BF16, LB_CHECK_FP8_GEMM) == LB_FAILED && std::strstr(lb_last_error(), "an FP8 GEMM gave"));
}

TEST(a_large_step_dequantizes_by_plans_and_into_memory_made_at_load) {
  SmallModel model = model_of(LB_F16, 1);
  model.hidden_size = model.intermediate_size = 64;
  model.layer_count = model.head_count = 1;
  model.quantized_format = LB_INT8;
  Runner runner(lb::make_backend, model);
  const shim::Counts loaded = shim::counts();
  const StepData data = chunk_of(Random(1).permutation(17), 0, 260);
  CHECK(close(runner.run(data), Runner(reference::make_backend, model).run(data), tolerance(LB_F16)));
  CHECK(shim::counts().gemm_heuristics == loaded.gemm_heuristics && shim::counts().allocations == loaded.allocations);
}

TEST(a_step_allocates_nothing_and_waits_only_to_be_collected) {
  const SmallModel model = model_of(LB_BF16, 3);
  Runner runner(lb::make_backend, model);
  const shim::Counts before = shim::counts();
  play(runner, script(model, {3, 3, 1, 2}, 20), 2);
  const shim::Counts after = shim::counts();
  CHECK(after.allocations == before.allocations);
  CHECK(after.waits == before.waits + 4);
  CHECK(after.graph_launches == before.graph_launches + 3);
}

TEST(tensor_parallelism_replays_no_cuda_graph) {
  for (int ranks : {1, 2}) {
    SmallModel model = model_of(LB_F16, 1);
    model.head_count = 2;
    model.settings.ranks = ranks;
    lb_engine* engine = nullptr;
    CHECK(lb_create(&model.settings, RankModels(model).views.data(), &engine) == LB_OK);
    const std::unique_ptr<lb_engine, decltype(&lb_destroy)> owner(engine, lb_destroy);
    for (const auto& [slab, values] : ModelData(model).random_weights())
      CHECK(lb_write_weight(engine, &slab, values.data()) == LB_OK);
    CHECK(lb_allocate_cache(engine, 1, 0) == LB_OK);
    const long before = shim::counts().graph_launches;
    const StepData decode = chunk_of({0}, 0, 1);
    const lb_step step = decode.view();
    lb_token_value results[1 + kVocab];
    double busy_ms = 0;
    CHECK(lb_submit(engine, &step, nullptr) == LB_OK && lb_collect(engine, results, 1 + kVocab, &busy_ms) == LB_OK);
    CHECK(results[0].token != LB_NONE);
    CHECK(shim::counts().graph_launches - before == (ranks == 1));
  }
}

TEST(an_odd_vocabulary_or_number_of_experts_is_padded_for_tensor_cores) {
  const SmallModel model = model_of(LB_F16, 2, with_moe(3, 3));
  const long before = shim::counts().unaligned_gemms;
  check_steps(model, script(model, {2, 2}, 5));
  CHECK(shim::counts().unaligned_gemms == before);
  Runner odd_widths(lb::make_backend, model_of(LB_F16, 1));
  CHECK(shim::counts().unaligned_gemms > before);
}

TEST(no_step_of_any_size_runs_a_cublas_heuristic) {
  SmallModel model = model_of(LB_F16, 7, with_moe(3, 3));
  model.settings.max_step_tokens = 131;  // like the 7 sequences, not a bucket's size
  model.settings.cuda_graphs = false;
  const long at_start = shim::counts().gemm_heuristics;
  Runner runner(lb::make_backend, model), expected(reference::make_backend, model);
  const long loaded = shim::counts().gemm_heuristics;
  CHECK(loaded > at_start);
  const std::vector<int32_t> table = Random(1).permutation(9);
  for (int length : {1, 3, 9, 65, 131}) {
    StepData data = chunk_of(table, 0, length, false);
    for (int back = std::min(length, 7) - 1; back >= 0; --back) data.add_sample(greedy_sample(kVocab), back);
    CHECK(close(runner.run(data), expected.run(data), tolerance(LB_F16)));
  }
  CHECK(shim::counts().gemm_heuristics == loaded);
}
#endif
