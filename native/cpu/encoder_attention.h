#pragma once

#include "cpu/tensors.h"
#include "cpu/thread_pool.h"

namespace lb::cpu {

class EncoderAttention {
 public:
  virtual ~EncoderAttention() = default;

  // `qkv` has all of the piece's rows, and `out` only `queries`. A layer's first call, which starts at row 0, packs
  // the keys and values for the others.
  virtual void run(RowSpan out, RowSpan qkv, const EncoderAttentionOp& op, const Piece& piece, Span queries) = 0;
};

// If `may_round`, and it is faster on this processor, operands are rounded to 16-bit integers.
std::unique_ptr<EncoderAttention> make_encoder_attention(bool may_round, ThreadPool& pool);

}  // namespace lb::cpu
