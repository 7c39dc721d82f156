// The operations that the forward pass is written over. A back end keeps weights, activations and the cache in
// whatever layout suits it, so they are opaque here.
#pragma once

#include <functional>
#include <memory>

#include "graph/communicator.h"
#include "graph/quantization.h"
#include "graph/step.h"

namespace lb {

class Weight {
 public:
  virtual ~Weight() = default;
  // The slab lies inside the weight.
  virtual void write(const lb_slab& slab, const void* data) = 0;
  // For a matrix of 4 bits, in place of `write`.
  virtual void write_codes(const Int4Rows&) { throw std::logic_error("the weight does not have 4 bits"); }
};

// A row for each token of the step. An operation gives its output as many rows as its input has.
class Activations {
 public:
  virtual ~Activations() = default;
  // Tests compare back ends through these two.
  virtual void assign(const std::vector<float>& values) = 0;
  virtual std::vector<float> values() const = 0;
};

// What follows a product. A gated matrix has twice the rows of its output: activation(first half) * second half.
enum class Epilogue { kNone, kActivation, kGatedActivation };

struct MatrixKind {
  Epilogue epilogue = Epilogue::kNone;
  int bits = 0;     // 0 for floats
  int experts = 0;  // if not 0, the weight is so many matrices, one below another
};

struct Experts {
  const Weight &router, &up, &down;
};

// `bias` is null where the model has none.
struct Affine {
  const Weight* weight = nullptr;
  const Weight* bias = nullptr;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::unique_ptr<Weight> make_matrix(int rows, int columns, MatrixKind kind) = 0;
  virtual std::unique_ptr<Weight> make_vector(int size) = 0;
  virtual std::unique_ptr<Activations> make_activations(int width) = 0;
  // The sum that runs through all layers, which a back end may keep more precisely.
  virtual std::unique_ptr<Activations> make_residual(int width) { return make_activations(width); }
  virtual void allocate_cache(int block_count) = 0;
  // Once the weights and the cache are there, a back end may record a step's operations, to replay them later.
  virtual void capture_graphs(const std::function<void()>& /* forward */) {}

  // The operations between these two work on this step. `begin_step` also makes its block copies. It returns
  // false if it has a recording of those operations, which `end_step` replays.
  virtual bool begin_step(const Step& step) = 0;
  virtual void end_step() = 0;

  // `positions` is null for a model with rope. A rank gives zeros for a token that it does not hold, and only the
  // first takes supplied embeddings.
  virtual void embed(Activations& out, const Weight& tokens, const Weight* positions) = 0;
  // residual += delta, if there is one; out = norm(residual).
  virtual void add_and_norm(Activations& out, Activations& residual, const Activations* delta, Affine norm) = 0;
  virtual void project(Activations& out, const Activations& in, Affine linear) = 0;
  // Norms (if given) and rotates queries and keys in place, then writes keys and values to the cache.
  virtual void rope_and_cache(Activations& qkv, int layer, const Weight* query_norm, const Weight* key_norm) = 0;
  virtual void attend(Activations& out, const Activations& qkv, int layer) = 0;
  // Each row goes through the experts that the router scores highest, and their outputs are weighed by its softmax.
  virtual void moe(Activations& out, const Activations& in, const Experts& experts) = 0;
  // Every rank calls it, and gets the same bits.
  virtual void all_reduce(Activations& part) = 0;
  // Drops all rows but the last of each chunk that ordered a sample.
  virtual void select_sampled_rows(Activations& rows) = 0;
  // `head` has this rank's tokens. The first rank samples for all.
  virtual void sample(const Activations& hidden, const Weight& head) = 0;

  // Waits for the oldest uncollected step, and writes its `result_count` results. Gives the milliseconds it ran for.
  // Only the first rank has results.
  virtual double collect(lb_token_value* results) = 0;
  // Ends the work of uncollected steps, before the weights and activations that it uses are freed.
  virtual void finish() noexcept {}
};

// Each library has one definition of what follows. `config` must outlive the back end.
std::unique_ptr<Backend> make_backend(const Config& config);
std::unique_ptr<Communicator> make_communicator(int ranks);
const char* kernel_name();
double free_device_memory(int ranks);
void check_device(int format, int head_size);

}  // namespace lb
