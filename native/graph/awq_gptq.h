#pragma once

#include <functional>

#include "graph/quantization.h"

namespace lb {

// Reads an AWQ or GPTQ tensor a band of rows at a time, into groups of `group_size` columns.
void read_packed(const lb_slab& slab, const lb_packed& packed, int group_size,
                 const std::function<void(const Int4Rows&)>& use);

}  // namespace lb
