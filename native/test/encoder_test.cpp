// The encoder, on whichever back end this is linked with.
#include <functional>

#include "reference/runner.h"
#include "test/cases.h"

using namespace lb;
using namespace lb::test;
using reference::Runner, reference::SmallEncoder;

namespace {

constexpr int kSlots = 300;

// What a log-probability may differ by, through two graphs in f16 or with inputs rounded to int16.
float tolerance() { return is_gpu() ? 2e-2f : 3e-3f; }

SmallModel vision_model(int head_size = 16) {
  SmallModel model;
  model.hidden_size = 24;
  model.intermediate_size = 40;
  model.vocab_size = 23;
  model.head_count = 2;
  model.settings.dtype = model.weight_format = model.cache_format = LB_F16;
  model.settings.max_sequences = model.settings.max_samples = 2;
  model.settings.max_step_tokens = 128;
  model.settings.encoder_slots = kSlots;
  model.block_count = 8;
  model.encoder.max_rows = 1100;
  model.encoder.head_size = head_size;
  return model;
}

// A CLIP with InternVL's additions, a Qwen and a Gemma, which between them use every parameter of the encoder's ops.
SmallModel clip() {
  SmallModel model = vision_model();
  model.layer_norm = model.qkv_bias = model.attention_out_bias = model.mlp_bias = true;
  model.gated = false;
  model.activation = LB_QUICK_GELU;
  SmallEncoder& encoder = model.encoder;
  encoder.class_token = encoder.learned_positions = encoder.first_norm = encoder.branch_gains = true;
  encoder.qk_norm_heads = model.head_count;
  encoder.merge_factor = 1;
  return model;
}

SmallModel qwen() {
  SmallModel model = vision_model(24);
  model.activation = LB_GELU_ERF;
  model.mrope = true;
  SmallEncoder& encoder = model.encoder;
  encoder.rope = encoder.windowed = encoder.deep_stack = encoder.learned_positions = true;
  encoder.frames = 2;
  encoder.qk_norm_heads = 1;
  return model;
}

SmallModel gemma() {
  SmallModel model = vision_model(24);
  model.bidirectional = true;
  model.windows[0] = model.windows[1] = 6;
  model.token_scale = 3;
  model.layer_input_size = 8;
  SmallEncoder& encoder = model.encoder;
  encoder.rope = encoder.channels_last = encoder.value_norm = encoder.clamped = encoder.pools = true;
  encoder.pair_distance = 6;
  encoder.merge_factor = 9;
  encoder.frames = 2;
  return model;
}

// Random pixels, in patches of a random order, with windows of 1 to 100 rows.
struct PieceData {
  PieceData(const SmallModel& model, int rows, int outputs)
      : height(ceil_div(rows, kAcross) * SmallEncoder::kPatchSize) {
    Random random(unsigned(rows) + 1);
    for (int value : random.ints(3 * width * height, 256)) pixels.push_back(uint8_t(value));
    patches = random.permutation(rows);
    if (model.encoder.class_token) patches[0] = LB_NONE;
    position_ids = random.ints(positions_per_row * rows, SmallEncoder::kPositions);
    position_weights = random.values(positions_per_row * rows, 1);
    rope_positions = random.ints(2 * rows, 40);
    for (int end = 0; end < rows;) window_ends.push_back(end = std::min(rows, end + 1 + random.below(100)));
    merged_rows = random.ints(outputs * model.encoder.merge_factor, rows);
    merged_rows[0] = 0;
    merged_rows.back() = rows - 1;
    slots = random.permutation(kSlots);
    slots.resize(size_t(outputs));
    const int merges = 1 + model.encoder.deep_stack;
    slices = (2 + merges) * ceil_div(rows, LB_ENCODER_SLICE_ROWS) + merges * ceil_div(outputs, LB_ENCODER_SLICE_ROWS);
  }

  // A step with no chunk. It points into this.
  StepData work(int from, int to) {
    view = {pixels.data(),
            patches.data(),
            position_ids.data(),
            position_weights.data(),
            rope_positions.data(),
            window_ends.data(),
            merged_rows.data(),
            slots.data(),
            width,
            height,
            int(patches.size()),
            positions_per_row,
            int(window_ends.size()),
            int(merged_rows.size()),
            int(slots.size())};
    StepData step;
    step.encoder_work = {{from == 0 ? &view : nullptr, from, to}};
    return step;
  }

  // Adds a prompt of text, up to 12 of the output rows from first to last, and text.
  StepData with_prompt(StepData step = {}) const {
    const int shown = std::min(int(slots.size()), 12);
    step.encoder_slots = {LB_NONE};
    for (int at = 0; at < shown; ++at)
      step.encoder_slots.push_back(slots[at * (slots.size() - 1) / std::max(shown - 1, 1)]);
    step.encoder_slots.push_back(LB_NONE);
    const int32_t table[] = {3};
    step.add_chunk(Random(2).ints(shown + 2, 23), table, 16, 0, shown + 2);
    for (int rows_back : {1, 0}) step.add_sample(greedy_sample(23), rows_back);
    return step;
  }

  // In steps of `slices_at_once`, of which the last also has the prompt.
  Values run(Runner& runner, int slices_at_once = INT_MAX) {
    int from = 0;
    for (; slices - from > slices_at_once; from += slices_at_once)
      CHECK(runner.run(work(from, from + slices_at_once)).empty());
    return runner.run(with_prompt(work(from, slices)));
  }

  Values run(MakeBackend make, const SmallModel& model, int slices_at_once = INT_MAX) {
    Runner runner(make, model);
    return run(runner, slices_at_once);
  }

  static constexpr int kAcross = 5;
  int width = kAcross * SmallEncoder::kPatchSize, height, positions_per_row = 4, slices;
  std::vector<uint8_t> pixels;
  std::vector<int32_t> patches, position_ids, rope_positions, window_ends, merged_rows, slots;
  Values position_weights;
  lb_piece view{};
};

// One attention op over a piece, a slice at a time.
Values attend(MakeBackend make, const SmallModel& model, PieceData& data, const Values& qkv, bool windowed) {
  const Config config = model.config();
  const auto backend = start(make, config);
  EncoderKernels& kernels = backend->encoder();
  const int rows = int(data.patches.size()), size = model.encoder.head_size, width = model.head_count * size;
  const auto in = kernels.make_rows(rows, 3 * width, false), out = backend->make_activations(width);
  in->assign(qkv);
  Step step;
  const EncoderInputs inputs{{false}, SmallEncoder::kPatchSize, 4, 0, false, false, LB_ENCODER_SLICE_ROWS};
  step.read(data.work(0, ceil_div(rows, LB_ENCODER_SLICE_ROWS)).view(), config, {model.hidden_size}, 0, inputs);
  backend->begin_step(step);
  Values all;
  for (const EncoderRun& run : step.encoder_runs) {
    in->select_rows(run.rows);
    kernels.begin_run(run);
    kernels.attention({out.get(), in.get(), model.head_count, size, windowed, 1 / std::sqrt(double(size))});
    for (float value : out->values()) all.push_back(value);
  }
  return all;
}

}  // namespace

TEST(encoder_attention_agrees_with_the_reference) {
  const struct {
    int head_size, rows, dtype;
  } cases[] = {{64, 290, LB_F16}, {72, 70, LB_BF16}, {80, 131, LB_F16}, {8, 1, LB_F16},
               {128, 33, LB_F16}, {72, 290, LB_F32}, {10, 40, LB_F32}};
  for (const auto [head_size, rows, dtype] : cases) {
    if (is_gpu() && dtype == LB_F32) continue;
    SmallModel model = vision_model(head_size);
    model.settings.dtype = dtype;
    if (is_gpu()) model.cache_format = dtype;
    PieceData data(model, rows, 1);
    const Values qkv = Random(4).weights(rows * 6 * head_size, 3);
    const float most = is_gpu() ? (dtype == LB_F16 ? 2e-3f : 1.5e-2f) : dtype == LB_F32 ? 1e-5f : 2e-3f;
    for (bool windowed : {false, true}) {
      describe_case("heads of %d, %d rows, windowed %d", head_size, rows, windowed);
      CHECK(close(attend(lb::make_backend, model, data, qkv, windowed),
                  attend(reference::make_backend, model, data, qkv, windowed), most));
    }
  }
}

TEST(an_encoder_agrees_with_the_reference) {
  for (SmallModel model : {clip(), qwen(), gemma()}) {
    PieceData data(model, 270, model.encoder.class_token ? 260 : 30);
    const Values expected = data.run(reference::make_backend, model);
    CHECK(close(data.run(lb::make_backend, model, 3), expected, tolerance()));
    if (is_gpu()) continue;
    model.settings.dtype = model.weight_format = model.cache_format = LB_F32;
    CHECK(close(data.run(lb::make_backend, model), data.run(reference::make_backend, model), 1e-4f));
  }
}

TEST(an_images_tokens_see_one_another_but_not_the_text_after_them) {
  for (bool bidirectional : {true, false}) {
    SmallModel model = gemma();
    model.bidirectional = bidirectional;
    PieceData data(model, 20, 5);
    Runner runner(lb::make_backend, model);
    data.run(runner);
    const auto after_first_image_row = [&](const std::function<void(StepData&)>& change) {
      StepData step = data.with_prompt();
      step.samples = {step.samples[0]};
      step.samples[0].row = 1;
      change(step);
      return runner.run(step);
    };
    const Values plain = after_first_image_row([](StepData&) {});
    CHECK(same_bits(plain, after_first_image_row([](StepData& step) { step.tokens[6] = (step.tokens[6] + 1) % 23; })));
    const Values changed = after_first_image_row([](StepData& step) { step.encoder_slots[5] = step.encoder_slots[1]; });
    CHECK(same_bits(plain, changed) == !bidirectional);
  }
}

TEST(an_encoder_with_int8_weights_agrees_with_the_reference) {
  SmallModel model = qwen();
  model.quantized_format = LB_INT8;
  PieceData data(model, 20, 5);
  CHECK(close(data.run(lb::make_backend, model), data.run(reference::make_backend, model), 0.1f));
}

TEST(an_encoders_patches_leave_out_the_pixels_beyond_the_last_whole_one) {
  const SmallModel model = qwen();
  PieceData data(model, 20, 5);
  ++data.width;
  data.pixels.resize(size_t(3 * data.width * data.height));
  data.patches[1] = 7;  // the third of the second line
  const EncoderInputs inputs{{false}, SmallEncoder::kPatchSize, 4};
  const Piece piece(*data.work(0, 1).encoder_work[0].piece, inputs, model.config());
  for (int y : {0, 1}) CHECK(std::memcmp(piece.pixels_of(1) + 6 * y, &data.pixels[3 * ((2 + y) * 11 + 4)], 6) == 0);
}

TEST(every_part_of_an_encoders_piece_changes_its_output) {
  const std::function<void(PieceData&)> changes[] = {
      [](PieceData& data) { std::reverse(data.pixels.begin(), data.pixels.end()); },
      [](PieceData& data) { std::reverse(data.patches.begin(), data.patches.end()); },
      [](PieceData& data) { std::reverse(data.position_ids.begin(), data.position_ids.end()); },
      [](PieceData& data) { std::reverse(data.position_weights.begin(), data.position_weights.end()); },
      [](PieceData& data) {
        for (size_t at = 0; at < data.rope_positions.size(); at += 2)
          std::swap(data.rope_positions[at], data.rope_positions[at + 1]);
      },
      [](PieceData& data) {
        data.window_ends = {3, 9, 20};
      },
      [](PieceData& data) { std::reverse(data.merged_rows.begin(), data.merged_rows.end()); }};
  Runner runner(lb::make_backend, qwen());
  const Values plain = PieceData(qwen(), 20, 5).run(runner);
  for (const auto& change : changes) {
    describe_case("change %d", int(&change - changes));
    PieceData data(qwen(), 20, 5);
    change(data);
    const Values changed = data.run(runner);
    CHECK(!std::equal(plain.begin(), plain.end(), changed.begin(),
                      [](float a, float b) { return std::fabs(a - b) < 2 * tolerance(); }));
  }
}

TEST(an_encoders_output_does_not_depend_on_slicing_threads_or_earlier_pieces) {
  if (is_gpu()) return;
  for (SmallModel model : {clip(), qwen(), gemma()}) {
    PieceData data(model, 1025, 257), other(model, 600, 7);
    const Values whole = data.run(lb::make_backend, model);
    model.settings.threads = 3;
    Runner runner(lb::make_backend, model);
    runner.run(other.work(0, 4));
    CHECK(same_bits(data.run(runner, 1), whole));
    CHECK(same_bits(data.run(runner, 7), whole));
    CHECK(same_bits(runner.run(data.with_prompt()), whole));
  }
}

TEST(a_lone_token_reads_the_slot_that_its_own_step_encodes) {
  const auto run = [](MakeBackend make) {
    Runner runner(make, qwen());
    PieceData data(qwen(), 8, 2);
    const int32_t table[] = {1};
    StepData step = data.work(0, data.slices);
    step.add_chunk({5}, table, 16, 0, 1);
    step.add_sample(greedy_sample(23));
    step.encoder_slots = {data.slots[1]};
    const Values first = runner.run(step);
    step.encoder_work.clear();  // a GPU now replays a CUDA graph
    CHECK(same_bits(runner.run(step), first));
    return first;
  };
  CHECK(close(run(lb::make_backend), run(reference::make_backend), tolerance()));
}

TEST(an_encoder_on_two_ranks_agrees_with_the_reference) {
  double bytes = 0;
  if (is_gpu() && lb_free_memory(2, &bytes) != LB_OK) return;
  SmallModel model = qwen();
  PieceData data(model, 40, 10);
  const Values expected = data.run(reference::make_backend, model);
  model.settings.ranks = 2;
  lb_engine* engine = nullptr;
  CHECK(lb_create(&model.settings, RankModels(model).views.data(), &engine) == LB_OK);
  const std::unique_ptr<lb_engine, void (*)(lb_engine*)> owner(engine, lb_destroy);
  for (const auto& [slab, values] : ModelData(model).random_weights())
    CHECK(lb_write_weight(engine, &slab, values.data()) == LB_OK);
  const StepData steps[] = {data.work(0, 2), data.with_prompt(data.work(2, data.slices))};
  const lb_step views[] = {steps[0].view(), steps[1].view()};
  CHECK(lb_submit(engine, &views[0], nullptr) == LB_BAD_ARGUMENT);
  CHECK(lb_allocate_cache(engine, model.block_count, 0) == LB_OK);

  // Both steps are in flight at once.
  int32_t heartbeat = 0;
  CHECK(lb_submit(engine, &views[0], &heartbeat) == LB_OK && heartbeat == 2 * 2);
  CHECK(lb_submit(engine, &views[1], nullptr) == LB_OK);
  std::vector<lb_token_value> results(2 * 24);
  for (int capacity : {0, 2 * 24}) CHECK(lb_collect(engine, results.data(), capacity, &bytes) == LB_OK);
  Values actual(expected.size());
  for (size_t at = 0; at < results.size(); ++at) actual.at(at / 24 * 23 + results[at].token) = results[at].value;
  CHECK(close(actual, expected, tolerance()));
}

TEST(bad_encoder_work_is_refused_and_changes_nothing) {
  const std::pair<const char*, std::function<void(PieceData&)>> faults[] = {
      {"smaller than a patch", [](PieceData& data) { data.width = 1; }},
      {"patch is outside", [](PieceData& data) { data.patches[3] = 20; }},
      {"patch is outside", [](PieceData& data) { data.patches[3] = LB_NONE; }},
      {"more than the encoder", [](PieceData& data) { data.patches.resize(1101); }},
      {"outside its table", [](PieceData& data) { data.position_ids.back() = SmallEncoder::kPositions; }},
      {"between 1 and 16", [](PieceData& data) { data.positions_per_row = 0; }},
      {"rope position", [](PieceData& data) { data.rope_positions.back() = -1; }},
      {"window is empty",
       [](PieceData& data) {
         data.window_ends = {4, 4, 20};
       }},
      {"window is empty, or outside", [](PieceData& data) { data.window_ends = {21}; }},
      {"do not cover", [](PieceData& data) { data.window_ends = {19}; }},
      {"merged row", [](PieceData& data) { data.merged_rows.back() = 20; }},
      {"one slot for each", [](PieceData& data) { data.slots.pop_back(); }},
      {"outside the encoder cache", [](PieceData& data) { data.slots.back() = kSlots; }},
      {"last slice", [](PieceData& data) { ++data.slices; }}};
  Runner runner(lb::make_backend, qwen());
  PieceData good(qwen(), 20, 5);
  const Values expected = good.run(runner);
  CHECK(refuses("does not continue", [&] { runner.run(good.work(good.slices, good.slices + 1)); }));
  runner.run(good.work(0, 2));
  for (const auto& [words, spoil] : faults) {
    PieceData data(qwen(), 20, 5);
    spoil(data);
    CHECK(refuses(words, [&] { runner.run(data.work(0, data.slices)); }));
  }
  CHECK(refuses("does not continue", [&] { runner.run(good.work(3, 4)); }));
  StepData prompt = good.with_prompt(good.work(2, good.slices));
  prompt.encoder_slots[0] = kSlots;
  CHECK(refuses("outside the encoder cache", [&] { runner.run(prompt); }));
  prompt.encoder_slots[0] = LB_NONE;
  CHECK(same_bits(runner.run(prompt), expected));

  SmallModel text = vision_model();
  text.encoder.max_rows = 0;
  Runner text_runner(lb::make_backend, text);
  CHECK(refuses("no encoder", [&] { text_runner.run(good.work(0, 1)); }));
  CHECK(refuses("no encoder", [&] { text_runner.run(good.with_prompt()); }));
}

TEST(an_encoder_whose_operands_do_not_fit_is_refused) {
  const auto find = [](ModelData& model, int kind) -> lb_op_params& {
    return std::find_if(model.encoder_ops.begin(), model.encoder_ops.end(),
                        [kind](const lb_op& op) { return op.kind == kind; })
        ->params;
  };
  const std::pair<const char*, std::function<void(ModelData&)>> faults[] = {
      {"store last", [](ModelData& model) { model.encoder_ops.pop_back(); }},
      {"encoder op 1: unknown op", [](ModelData& model) { model.encoder_ops[1].kind = LB_OP_ATTENTION; }},
      {"wrong width", [&](ModelData& model) { ++find(model, LB_OP_PATCHES).patches.frames; }},
      {"crosses stages",
       [&](ModelData& model) { model.buffers[find(model, LB_OP_ADD).add.residual].holds_piece = false; }},
      {"does not hold the piece",
       [&](ModelData& model) { model.buffers[find(model, LB_OP_ENCODER_ROPE).encoder_rope.qkv].holds_piece = false; }},
      {"in heads", [&](ModelData& model) { find(model, LB_OP_ENCODER_ATTENTION).encoder_attention.head_size = 7; }},
      {"QK norm", [&](ModelData& model) { find(model, LB_OP_ENCODER_ROPE).encoder_rope.query_norm = 0; }},
      {"stored twice", [&](ModelData& model) { find(model, LB_OP_STORE_ENCODED).store_encoded.plane = 0; }},
      {"does not store that plane",
       [&](ModelData& model) { find(model, LB_OP_STORE_ENCODED).store_encoded.plane = 2; }},
      {"a decoder uses", [](ModelData& model) { model.buffers[0].holds_piece = true; }}};
  const SmallModel small = qwen();
  const Config config = small.config();
  for (const auto& [words, spoil] : faults) {
    ModelData data(small);
    spoil(data);
    CHECK(refuses(words, [&] { Model(data.view(), config, *lb::make_backend(config)); }));
  }
}
