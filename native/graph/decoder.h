#pragma once

#include "graph/weight_store.h"

namespace lb {

// The one forward pass: a pre-norm transformer decoder, whose variants are settings of Config.
//
// Under tensor parallelism each rank runs it over its own heads, its own share of the feed-forward width and its own
// tokens of the vocabulary. What it adds to the residual is then a part of a sum, which `all_reduce` completes.
class Decoder {
 public:
  Decoder(const Config& config, Backend& backend);

  WeightStore& weights() { return weights_; }
  void capture_graphs();
  // A step is begun, which involves no other rank, and then run.
  void begin(const Step& step);
  void run(int32_t* heartbeat);

 private:
  struct Layer {
    Affine attention_norm, qkv, attention_out, mlp_norm, up, down;
    const Weight* query_norm = nullptr;
    const Weight* key_norm = nullptr;
    const Weight* router = nullptr;  // with one, `up` and `down` are stacks of experts
  };

  Affine add_norm(lb_weight name, lb_weight bias_name, int layer);
  Affine add_linear(lb_weight name, lb_weight bias_name, int layer, bool biased, const Part& part, MatrixKind kind);
  void add_attention(Layer& layer, int index);
  void add_feed_forward(Layer& layer, int index);
  void forward(int32_t* heartbeat);
  void feed_forward(const Layer& layer);
  void all_reduce(Activations& part);

  const Config& config_;
  Backend& backend_;
  WeightStore weights_;
  const Weight* embedding_;
  const Weight* position_embedding_ = nullptr;
  const Weight* head_;
  Affine final_norm_;
  std::vector<Layer> layers_;
  std::unique_ptr<Activations> residual_, normed_, delta_, qkv_, attended_, expanded_;
  bool needs_forward_ = true;
};

}  // namespace lb
