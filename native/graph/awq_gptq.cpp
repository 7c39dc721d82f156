#include "graph/awq_gptq.h"

#include <numeric>
#include <vector>

namespace lb {
namespace {

// Enough that a band reads whole cache lines of the tensor, whose rows are inputs.
constexpr int kBandRows = 256;

// The nibble of an AWQ word that holds each of its eight outputs.
constexpr int kAwqNibbles[] = {0, 4, 1, 5, 2, 6, 3, 7};

constexpr uint32_t nibble(uint32_t word, int index) { return word >> 4 * index & 15; }

// Nibble j of word i changes places with nibble i of word j.
void transpose_nibbles(uint32_t (&words)[8]) {
  constexpr uint32_t kMasks[] = {0x0f0f0f0f, 0x00ff00ff, 0x0000ffff};
  for (int level = 0; level < 3; ++level) {
    const int distance = 1 << level;
    for (int low = 0; low < 8; ++low) {
      if (low & distance) continue;
      const uint32_t difference = ((words[low] >> 4 * distance) ^ words[low + distance]) & kMasks[level];
      words[low] ^= difference << 4 * distance;
      words[low + distance] ^= difference;
    }
  }
}

// The inputs sorted by group. Empty if they are in order already.
std::vector<int32_t> order_of(const lb_packed& packed, int columns) {
  if (!packed.groups) return {};
  std::vector<int32_t> order(size_t(columns), 0);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return packed.groups[a] < packed.groups[b]; });
  for (int at = 0; at < columns; ++at) {
    require(packed.groups[order[at]] == at / packed.group_size,
            "its g_idx does not give each group its share of inputs");
  }
  return std::is_sorted(order.begin(), order.end()) ? std::vector<int32_t>{} : order;
}

class Band {
 public:
  Band(const lb_slab& slab, const lb_packed& packed, int group_size)
      : slab_(slab),
        packed_(packed),
        outputs_(size_t(packed.outputs)),
        group_size_(size_t(group_size)),
        word_stride_(size_t(slab.columns / 8)),
        group_stride_(size_t(slab.columns / group_size)),
        order_(order_of(packed, slab.columns)),
        words_(kBandRows * word_stride_),
        zeros_(kBandRows * group_stride_),
        scales_(kBandRows * group_stride_) {}

  Int4Rows read(int first, int rows) {
    first_output_ = size_t(packed_.first_output + first);
    rows_ = size_t(rows);
    packed_.packing == LB_AWQ ? read_awq_codes() : read_gptq_codes();
    read_groups();
    return {slab_.first_row + first, rows,         words_.data(), zeros_.data(),
            scales_.data(),          word_stride_, group_stride_, order_.empty() ? nullptr : order_.data()};
  }

 private:
  void read_awq_codes() {
    for (size_t word = 0; word < word_stride_; ++word) {
      for (size_t row = 0; row < rows_; row += 8) {
        uint32_t square[8];
        for (size_t at = 0; at < 8; ++at)
          square[at] = packed_.codes[((8 * word + at) * outputs_ + first_output_ + row) / 8];
        transpose_nibbles(square);
        for (size_t at = 0; at < 8; ++at) words_[(row + at) * word_stride_ + word] = square[kAwqNibbles[at]];
      }
    }
  }

  void read_gptq_codes() {
    for (size_t word = 0; word < word_stride_; ++word) {
      for (size_t row = 0; row < rows_; ++row) {
        const uint32_t* codes = packed_.codes + first_output_ + row;
        uint32_t own = order_.empty() ? codes[word * outputs_] : 0;
        for (size_t at = 0; at < 8 && !order_.empty(); ++at) {
          const int input = order_[8 * word + at];
          own |= nibble(codes[size_t(input / 8) * outputs_], input % 8) << 4 * at;
        }
        words_[row * word_stride_ + word] = own;
      }
    }
  }

  void read_groups() {
    with_type(slab_.format, [&](auto type) {
      for (size_t group = 0; group < group_stride_; ++group) {
        const size_t first = group * group_size_ / size_t(packed_.group_size) * outputs_ + first_output_;
        for (size_t row = 0; row < rows_; ++row) {
          const size_t from = first + row, to = row * group_stride_ + group;
          const int place = packed_.packing == LB_AWQ ? kAwqNibbles[from % 8] : int(from % 8);
          // GPTQ's first format stores one less than the zero.
          zeros_[to] = uint8_t((nibble(packed_.zeros[from / 8], place) + (packed_.packing == LB_GPTQ)) & 15);
          scales_[to] = widen(static_cast<const decltype(type)*>(packed_.scales)[from]);
        }
      }
    });
    require(all_finite(scales_.data(), rows_ * group_stride_), "its scales hold NaN or infinity");
  }

  const lb_slab& slab_;
  const lb_packed& packed_;
  const size_t outputs_, group_size_, word_stride_, group_stride_;
  const std::vector<int32_t> order_;
  std::vector<uint32_t> words_;
  std::vector<uint8_t> zeros_;
  std::vector<float> scales_;
  size_t first_output_ = 0, rows_ = 0;
};

}  // namespace

void read_packed(const lb_slab& slab, const lb_packed& packed, int group_size,
                 const std::function<void(const Int4Rows&)>& use) {
  require(packed.codes && packed.zeros && packed.scales, "a part of the packed tensor is null");
  require(within(packed.packing, LB_GPTQ_V2 + 1) && !(packed.packing == LB_AWQ && packed.groups), "unknown packing");
  require(packed.group_size > 0 && packed.group_size % group_size == 0 && slab.columns % packed.group_size == 0,
          "the groups do not divide the inputs");
  require(packed.first_output >= 0 && packed.first_output <= packed.outputs &&
              slab.rows <= packed.outputs - packed.first_output &&
              (packed.outputs | packed.first_output | slab.rows) % 8 == 0,
          "the slab is not whole words of the packed tensor");
  Band band(slab, packed, group_size);
  for (int first = 0; first < slab.rows; first += kBandRows)
    use(band.read(first, std::min(kBandRows, slab.rows - first)));
}

}  // namespace lb
