#include "test/cases.h"

using namespace lb;
using namespace lb::test;

TEST(attention_agrees_with_the_reference) {
  struct Case {
    int heads, kv_heads, head_size, block_size, window, length;
  };
  for (const Case& each : {Case{3, 1, 64, 16, LB_NONE, 530}, Case{2, 2, 128, 32, LB_NONE, 270},
                           Case{7, 1, 16, 48, 40, 530}, Case{4, 2, 80, 64, 1, 70}, Case{2, 1, 32, 16, 270, 600},
                           Case{1, 1, 256, 16, LB_NONE, 40}, Case{50, 1, 48, 16, 17, 20}}) {
    for (int format : {LB_F32, LB_F16}) {
      SmallModel model =
          attention_model(each.heads, each.kv_heads, each.head_size, each.block_size, each.window, format);
      // In f16, a last-bit difference from rope or a norm can round a key the other way, so those are left out.
      model.learned_positions = format == LB_F16 ? 4096 : 0;
      model.qk_norm = format == LB_F32 && each.kv_heads == 2;
      const std::vector<int> lengths{each.length, 1, 33};
      const Values expected = run_attention(reference::make_backend, model, lengths, 1000);
      CHECK(close(run_attention(lb::make_backend, model, lengths, 90), expected, 1e-4f));
    }
  }
}

TEST(attention_ignores_chunking_and_threads) {
  for (int window : {int{LB_NONE}, 300}) {
    SmallModel model = attention_model(3, 1, 32, 16, window, LB_F16);
    const std::vector<int> lengths{790};
    model.settings.threads = 1;
    const Values whole = run_attention(lb::make_backend, model, lengths, 100000);
    for (int longest_chunk : {1, 4, 200}) {
      model.settings.threads = longest_chunk == 4 ? 3 : 2;
      CHECK(same_bits(run_attention(lb::make_backend, model, lengths, longest_chunk), whole));
    }
  }
}
