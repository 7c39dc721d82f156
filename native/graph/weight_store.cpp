#include "graph/weight_store.h"

#include "graph/awq_gptq.h"

namespace lb {
namespace {

int own_row_count(const Part& part) {
  int count = 0;
  for (Span span : part.own_rows) count += span.count;
  return count;
}

Part stacked(const Part& one, int count) {
  Part all{one.rows * count, one.columns, {}, one.own_columns};
  for (int index = 0; index < count; ++index) {
    for (Span span : one.own_rows) all.own_rows.push_back({index * one.rows + span.first, span.count});
  }
  return all;
}

// Copies some of the lines of a table, and some of the values of each.
std::vector<char> cut_out(const char* table, int line_length, Span lines, Span values, size_t value_bytes) {
  std::vector<char> cut;
  cut.reserve(size_t(lines.count) * size_t(values.count) * value_bytes);
  for (int line = lines.first; line < lines.end(); ++line) {
    const char* first = table + (size_t(line) * size_t(line_length) + size_t(values.first)) * value_bytes;
    cut.insert(cut.end(), first, first + size_t(values.count) * value_bytes);
  }
  return cut;
}

void write_finite(Weight& weight, const lb_slab& slab, const void* data) {
  with_type(slab.format, [&](auto type) {
    require(all_finite(static_cast<const decltype(type)*>(data), size_t(slab.rows) * size_t(slab.columns)),
            "it holds NaN or infinity");
  });
  weight.write(slab, data);
}

}  // namespace

const Weight* WeightStore::add_matrix(lb_weight name, int layer, Part part, MatrixKind kind) {
  const int rows = own_row_count(part), columns = part.own_columns.count;
  require(kind.bits != 4 || (columns % config_.packed_group == 0 && part.own_columns.first % config_.packed_group == 0),
          "the groups do not divide a matrix's inputs");
  const bool reorderable = columns == part.columns && kind.experts == 0;
  if (kind.experts > 0) part = stacked(part, kind.experts);
  return add(
      name, layer,
      {rows ? backend_.make_matrix(rows, columns, kind) : nullptr, part, kind.bits == 4, reorderable, part.rows, {}});
}

const Weight* WeightStore::add_vector(lb_weight name, int layer, const Part& part) {
  const int size = own_row_count(part);
  return add(name, layer, {size ? backend_.make_vector(size) : nullptr, part, false, false, part.rows, {}});
}

const Weight* WeightStore::add(lb_weight name, int layer, Entry entry) {
  ++incomplete_;
  return (entries_[{name, layer}] = std::move(entry)).weight.get();
}

WeightStore::Entry& WeightStore::entry_for(const lb_slab& slab, bool packed) {
  const auto found = entries_.find({slab.weight, slab.layer});
  require(found != entries_.end(), "the model has no such weight");
  Entry& entry = found->second;
  require(slab.first_row >= 0 && slab.rows > 0 && slab.rows <= entry.part.rows - slab.first_row &&
              slab.columns == entry.part.columns,
          "the slab is not whole rows of the weight");
  require(slab.rows <= entry.unwritten_rows, "the weight was written twice");
  require(packed == entry.packed, "one of the weight and the slab is packed, and the other is not");
  return entry;
}

std::vector<WeightStore::Overlap> WeightStore::overlaps(const Part& part, const lb_slab& slab) {
  std::vector<Overlap> found;
  int own_row = 0;
  for (Span span : part.own_rows) {
    const int first = std::max(span.first, slab.first_row), end = std::min(span.end(), slab.first_row + slab.rows);
    if (first < end) found.push_back({{first - slab.first_row, end - first}, own_row + first - span.first});
    own_row += span.count;
  }
  return found;
}

void WeightStore::count_written(Entry& entry, int rows) {
  entry.unwritten_rows -= rows;
  if (entry.unwritten_rows == 0) --incomplete_;
}

void WeightStore::write(const lb_slab& slab, const void* data) {
  Entry& entry = entry_for(slab, false);
  const size_t value_bytes = with_type(slab.format, [](auto type) { return sizeof type; });
  const Span columns = entry.part.own_columns;
  const char* table = static_cast<const char*>(data);
  for (const auto& [rows, own_row] : overlaps(entry.part, slab)) {
    const lb_slab own{slab.weight, slab.layer, slab.format, own_row, rows.count, columns.count, slab.transposed};
    if (columns.count == slab.columns && (!slab.transposed || rows.count == slab.rows)) {
      write_finite(*entry.weight, own, table + size_t(rows.first) * size_t(slab.columns) * value_bytes);
    } else if (slab.transposed) {
      write_finite(*entry.weight, own, cut_out(table, slab.rows, columns, rows, value_bytes).data());
    } else {
      write_finite(*entry.weight, own, cut_out(table, slab.columns, rows, columns, value_bytes).data());
    }
  }
  count_written(entry, slab.rows);
}

void WeightStore::write(const lb_slab& slab, const lb_packed& packed) {
  Entry& entry = entry_for(slab, true);
  const int first_column = entry.part.own_columns.first, first_group = first_column / config_.packed_group;
  require(within(packed.first_output, packed.outputs), "the slab is outside the packed tensor");
  for (const Overlap& overlap : overlaps(entry.part, slab)) {
    lb_slab own = slab;
    own.first_row = overlap.own_row;
    own.rows = overlap.rows.count;
    lb_packed own_outputs = packed;
    own_outputs.first_output += overlap.rows.first;
    read_packed(own, own_outputs, config_.packed_group, [&](Int4Rows band) {
      const std::vector<int32_t> order(band.order, band.order + (band.order ? slab.columns : 0));
      require(order.empty() || entry.reorderable,
              "its g_idx is out of order, which split inputs and experts cannot be");
      if (!entry.order) entry.order = order;
      require(order == *entry.order, "its g_idx differs from that of a matrix with the same inputs");
      band.words += first_column / 8;
      band.zeros += first_group;
      band.scales += first_group;
      entry.weight->write_codes(band);
    });
  }
  count_written(entry, slab.rows);
}

}  // namespace lb
