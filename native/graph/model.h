#pragma once

#include "graph/weight_store.h"

namespace lb {

// One rank's share of a model: its weights, its activation buffers, and the graphs that run over them. It knows
// nothing of architectures, which are built in src/engine/models/architectures/.
class Model {
 public:
  // Refuses a model in which an op's operands do not exist or do not fit together.
  Model(const lb_model& model, const Config& config, Backend& backend);

  WeightStore& weights() { return weights_; }
  const DecoderInputs& decoder_inputs() const { return decoder_inputs_; }
  const EncoderInputs& encoder_inputs() const { return encoder_inputs_; }

  void capture_cuda_graphs();
  // A step is these three calls. Beginning involves no other rank, and only sampling reads the step's bitmasks.
  void begin(const Step& step);
  void forward(int32_t* heartbeat);
  void sample();

 private:
  class Binder;
  class DecoderBinder;
  class EncoderBinder;

  struct BoundOp {
    int kind;
    std::function<void()> run;
  };

  // Of the encoder cache.
  struct Plane {
    std::unique_ptr<Activations> slots;
    int width;
  };

  void bind_decoder(const lb_model& model);
  void bind_encoder(const lb_model& model);
  void encode(const std::vector<EncoderRun>& runs, int32_t* heartbeat);
  // Every op but the last, which samples.
  void run_layers(int32_t* heartbeat);

  const Config& config_;
  Backend& backend_;
  WeightStore weights_;
  std::vector<std::unique_ptr<Activations>> buffers_;
  std::vector<BoundOp> decoder_ops_;
  DecoderInputs decoder_inputs_{};
  std::vector<Activations*> piece_buffers_;
  std::vector<std::vector<std::function<void()>>> encoder_stages_;
  EncoderInputs encoder_inputs_;
  std::vector<Plane> encoder_cache_;
  const Step* step_ = nullptr;  // that has begun
  bool replayed_ = false;       // its forward pass, as a CUDA graph
};

}  // namespace lb
