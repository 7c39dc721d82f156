#pragma once

#include "model/weight_store.h"

namespace lb {

// The one forward pass: a pre-norm transformer decoder, whose variants are settings of Config.
class Decoder {
 public:
  Decoder(const Config& config, Backend& backend);

  WeightStore& weights() { return weights_; }
  void record_steps();
  void forward(const Step& step, int32_t* heartbeat);

 private:
  struct Layer {
    Affine attention_norm, qkv, attention_out, mlp_norm, up, down;
    const Weight* query_norm = nullptr;
    const Weight* key_norm = nullptr;
  };

  Affine add_norm(lb_weight name, lb_weight bias_name, int layer);
  Layer add_layer(int index);
  void run_operations(int32_t* heartbeat);

  const Config& config_;
  Backend& backend_;
  WeightStore weights_;
  const Weight* embedding_;
  const Weight* position_embedding_ = nullptr;
  const Weight* head_;
  Affine final_norm_;
  std::vector<Layer> layers_;
  std::unique_ptr<Activations> residual_, normed_, delta_, qkv_, attended_, expanded_;
};

}  // namespace lb
