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
  const std::vector<GraphInputs>& graph_inputs() const { return graph_inputs_; }

  void capture_graphs();
  // A step is begun, which involves no other rank, and then run.
  void begin(const Step& step);
  void run(int32_t* heartbeat);

 private:
  class Binder;

  struct BoundOp {
    int kind;
    std::function<void()> run;
  };

  void forward(int graph, int32_t* heartbeat);

  Backend& backend_;
  WeightStore weights_;
  std::vector<std::unique_ptr<Activations>> buffers_;
  std::vector<std::vector<BoundOp>> graphs_;
  std::vector<GraphInputs> graph_inputs_;
  int graph_to_run_ = LB_NONE;  // LB_NONE if the back end replays a CUDA graph
};

}  // namespace lb
