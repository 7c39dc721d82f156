#pragma once

#include "cuda/kernel.cuh"

namespace lb::cuda {

// A token or an expert. Ties go to the lower index.
struct Candidate {
  __device__ bool beats(Candidate other) const {
    return logit > other.logit || (logit == other.logit && index < other.index);
  }

  float logit;
  int index;
};

// Every lane gets it.
__device__ inline Candidate best_of_warp(Candidate best) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    const Candidate other{__shfl_xor_sync(kAllLanes, best.logit, distance),
                          __shfl_xor_sync(kAllLanes, best.index, distance)};
    if (other.beats(best)) best = other;
  }
  return best;
}

}  // namespace lb::cuda
