#include "model/weight_store.h"

#include "model/require.h"

namespace lb {

const Weight* WeightStore::add_matrix(lb_weight name, int layer, int rows, int columns, Epilogue epilogue) {
  return add(name, layer, rows, columns, backend_.make_matrix(rows, columns, epilogue));
}

const Weight* WeightStore::add_vector(lb_weight name, int layer, int size) {
  return add(name, layer, size, 1, backend_.make_vector(size));
}

const Weight* WeightStore::add(lb_weight name, int layer, int rows, int columns, std::unique_ptr<Weight> weight) {
  Entry& entry = entries_[{name, layer}] = {std::move(weight), rows, columns, rows};
  ++incomplete_;
  return entry.weight.get();
}

void WeightStore::write(const lb_slab& slab, const void* data) {
  const auto found = entries_.find({slab.weight, slab.layer});
  require(found != entries_.end(), "the model has no such weight");
  Entry& entry = found->second;
  require(
      slab.first_row >= 0 && slab.rows > 0 && slab.rows <= entry.rows - slab.first_row && slab.columns == entry.columns,
      "the slab is not whole rows of the weight");
  require(slab.rows <= entry.unwritten_rows, "the weight was written twice");
  entry.weight->write(slab, data);
  entry.unwritten_rows -= slab.rows;
  if (entry.unwritten_rows == 0) --incomplete_;
}

}  // namespace lb
