// Reductions by a whole thread block over one row of logits. Every thread gets the same result.
#pragma once

#include <climits>

#include "cuda/candidate.cuh"

namespace lb::cuda {

constexpr int kDigitBits = 4, kDigits = 1 << kDigitBits;

// Shared memory. Each reduction leaves it free for the next.
union RowScratch {
  Candidate candidates[kMaxWarps];
  float sums[kMaxWarps];
  float digit_sums[kMaxWarps][kDigits];
};

struct LogitRow {
  template <class Visit>
  __device__ void for_each(Visit&& visit) const {
    const int whole = size / 4 * 4;
#pragma unroll 4
    for (int token = 4 * threadIdx.x; token < whole; token += 4 * blockDim.x) {
      float four[4];
      load(four, logits + token);
#pragma unroll
      for (int at = 0; at < 4; ++at) visit(token + at, four[at]);
    }
    if (const int token = whole + threadIdx.x; token < size) visit(token, logits[token]);
  }

  // The likeliest token that `ceiling` beats. A NaN counts as infinity, so one test of the result finds both.
  __device__ Candidate best_below(Candidate ceiling) const {
    Candidate best{-INFINITY, INT_MAX};
    for_each([&](int token, float logit) {
      const Candidate candidate{logit == logit ? logit : INFINITY, token};
      if (candidate.beats(best) && ceiling.beats(candidate)) best = candidate;
    });
    best = best_of_warp(best);
    if (lane_index() == 0) scratch.candidates[warp_index()] = best;
    __syncthreads();
    best = scratch.candidates[min(lane_index(), warp_count() - 1)];
    __syncthreads();
    return best_of_warp(best);
  }

  __device__ Candidate best() const { return best_below({INFINITY, -1}); }

  template <class Measure>
  __device__ float total(Measure&& measure) const {
    float sum = 0;
    for_each([&](int, float logit) { sum += measure(logit); });
    return block_sum(sum, scratch.sums);
  }

  // Radix select, for top-k and top-p. A token's depth is max_logit - logit. Returns the least depth at which the sum
  // of `measure` over the tokens down to it reaches `target`. Each pass over the row fixes one digit of the depth's
  // bits.
  template <class Measure>
  __device__ float depth_reaching(float target, float max_logit, Measure&& measure) const {
    uint32_t settled = 0;
    for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
      float sums[kDigits] = {};
      for_each([&](int, float logit) {
        const uint32_t digit = (__float_as_uint(fabsf(max_logit - logit)) ^ settled) >> shift;
        if (digit >= kDigits) return;
        const float amount = measure(logit);
#pragma unroll
        for (uint32_t each = 0; each < kDigits; ++each) sums[each] += each == digit ? amount : 0;
      });
      const float lane_total = total_for_lane(sums);
      // If rounding leaves the target out of reach, the last digit takes all that there is.
      uint32_t digit = 0;
      for (; digit < kDigits - 1; ++digit) {
        const float amount = __shfl_sync(kAllLanes, lane_total, digit);
        if (amount >= target) break;
        target -= amount;
      }
      settled |= digit << shift;
    }
    return __uint_as_float(min(settled, __float_as_uint(INFINITY)));
  }

  // Inverse-CDF sampling, in token order. Each round divides the range among the warps and keeps one part, so a block
  // needs at least two warps. A part with no weight is never kept, whatever the rounding.
  template <class WeightOf>
  __device__ int draw(float uniform, WeightOf&& weight_of) const {
    int first = 0;
    float left = 0;
    for (int count = size; count > 1;) {
      const int part = (count + warp_count() - 1) / warp_count();
      const int stop = min((warp_index() + 1) * part, count);
      float sum = 0;
#pragma unroll 8
      for (int at = warp_index() * part + lane_index(); at < stop; at += kWarpSize)
        sum += weight_of(logits[first + at]);
      sum = lane_sum(sum);
      if (lane_index() == 0) scratch.sums[warp_index()] = sum;
      __syncthreads();

      if (count == size) {
        for (int warp = 0; warp < warp_count(); ++warp) left += scratch.sums[warp];
        left *= uniform;
      }
      int kept = 0;
      float before = 0, passed = 0;
      for (int warp = 0; warp < warp_count() && passed <= left; ++warp) {
        if (scratch.sums[warp] == 0) continue;
        kept = warp;
        before = passed;
        passed += scratch.sums[warp];
      }
      __syncthreads();
      left -= before;
      first += kept * part;
      count = min(part, count - kept * part);
    }
    return first;
  }

  const float* logits;
  int size;
  RowScratch& scratch;

 private:
  // Lane d of every warp gets the block's total for digit d.
  __device__ float total_for_lane(const float (&sums)[kDigits]) const {
#pragma unroll
    for (int digit = 0; digit < kDigits; ++digit) {
      const float sum = lane_sum(sums[digit]);
      if (lane_index() == 0) scratch.digit_sums[warp_index()][digit] = sum;
    }
    __syncthreads();
    float sum = 0;
    for (int warp = 0; warp < warp_count(); ++warp) sum += scratch.digit_sums[warp][lane_index() % kDigits];
    __syncthreads();
    return sum;
  }
};

}  // namespace lb::cuda
