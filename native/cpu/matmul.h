#pragma once

#include "cpu/packed_matrix.h"
#include "cpu/tensors.h"

namespace lb::cpu {

// out = epilogue(in * matrix' + bias). `bias` may be null.
void multiply(RowSpan out, RowSpan in, const PackedMatrix& matrix, const float* bias, int activation, ThreadPool& pool);

}  // namespace lb::cpu
