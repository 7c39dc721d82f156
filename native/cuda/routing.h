// Sends rows to experts and back, on the device. Choice c is the (c % chosen)th of row c / chosen.
#pragma once

#include "cuda/tiled_gemm.h"

namespace lb::cuda {

struct RoutingArguments {
  const float* logits;  // rows of `stride`
  int* experts;         // each choice's
  float* weights;       // likewise
  int* grouped;         // the choices, expert by expert
  ExpertTile* tiles;
  int rows, stride, expert_count, chosen;
  int tile_rows, tile_count;
  bool renormalize;
};

struct MixArguments {
  void* out;
  const void* outputs;  // a row for each choice
  const float* weights;
  int rows, width, chosen;
};

void route(const RoutingArguments& arguments, cudaStream_t stream);
void mix(int format, const MixArguments& arguments, cudaStream_t stream);

}  // namespace lb::cuda
