#pragma once

#include <map>
#include <optional>
#include <utility>

#include "graph/backend.h"

namespace lb {

// A weight's size in the whole model, and what a rank keeps of it.
struct Part {
  static Part whole(int rows, int columns) { return {rows, columns, {{0, rows}}, {0, columns}}; }

  int rows, columns;
  std::vector<Span> own_rows;  // laid end to end; none if the rank does without the weight
  Span own_columns;
};

// Owns a rank's weights, finds them by their ABI names, takes its part of each slab, and knows whether all are written.
class WeightStore {
 public:
  WeightStore(const Config& config, Backend& backend) : config_(config), backend_(backend) {}

  // These give null for a part with no rows. A stack of experts' part is that of one expert.
  const Weight* add_matrix(lb_weight name, int layer, Part part, MatrixKind kind = {});
  const Weight* add_vector(lb_weight name, int layer, const Part& part);

  // No write to a back end's weight spans two experts.
  void write(const lb_slab& slab, const void* data);
  void write(const lb_slab& slab, const lb_packed& packed);
  bool complete() const { return incomplete_ == 0; }

 private:
  struct Entry {
    std::unique_ptr<Weight> weight;
    Part part;
    bool packed, reorderable;
    int unwritten_rows;
    std::optional<std::vector<int32_t>> order;  // of a packed weight's inputs, once known; empty if they are in order
  };

  // Rows of a slab that the rank keeps, and where they start in its weight.
  struct Overlap {
    Span rows;
    int own_row;
  };

  const Weight* add(lb_weight name, int layer, Entry entry);
  Entry& entry_for(const lb_slab& slab, bool packed);
  static std::vector<Overlap> overlaps(const Part& part, const lb_slab& slab);
  void count_written(Entry& entry, int rows);

  const Config& config_;
  Backend& backend_;
  std::map<std::pair<int, int>, Entry> entries_;
  int incomplete_ = 0;
};

}  // namespace lb
