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
  Entry& entry = entries_[{name, layer}] = {std::move(weight), rows, columns, int64_t{rows} * columns};
  ++incomplete_;
  return entry.weight.get();
}

void WeightStore::write(const lb_slab& slab, const void* data) {
  const auto found = entries_.find({slab.weight, slab.layer});
  require(found != entries_.end(), "the model has no such weight");
  Entry& entry = found->second;
  require(slab.first_row >= 0 && slab.rows > 0 && slab.rows <= entry.rows - slab.first_row && slab.first_column >= 0 &&
              slab.columns > 0 && slab.columns <= entry.columns - slab.first_column,
          "the slab is outside the weight");
  const int64_t size = int64_t{slab.rows} * slab.columns;
  require(size <= entry.unwritten, "the weight was written twice");
  entry.weight->write(slab, data);
  entry.unwritten -= size;
  if (entry.unwritten == 0) --incomplete_;
}

}  // namespace lb
