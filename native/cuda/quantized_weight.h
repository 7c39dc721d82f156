#pragma once

#include "cuda/tensors.h"

namespace lb::cuda {

// A matrix of 4 or 8 bits, laid out on the host as tiled_gemm.h says.
class QuantizedWeight final : public DeviceWeight {
 public:
  QuantizedWeight(Uploader& through, int value_format, int row_count, int column_count, MatrixKind of_kind,
                  int packed_group);

  void write(const lb_slab& slab, const void* data) override;
  void write_codes(const Int4Rows& band) override;

  DeviceMemory scales;
  DeviceMemory order;  // as in Int4Rows, or empty

 private:
  void send(int first_row, int count, const std::vector<uint32_t>& words);

  const int group_size_;
  const size_t row_words_;
  int unwritten_rows_;
  std::vector<uint32_t> unsent_scales_;  // they interleave rows, so they go once all are written
};

}  // namespace lb::cuda
