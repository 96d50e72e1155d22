// The transposed convolution onto few channels, such as a stem's gradient by its images. Gathering
// would leave most lanes idle. So a product's columns are all the taps of one of the kernel's rows,
// and they are then spread along a row of x.
#include <optional>

#include "common/cpu/scratch.h"
#include "conv/cpu_epilogue.h"
#include "conv/cpu_forms.h"
#include "conv/cpu_products.h"

namespace jax_ops::conv {
namespace {

class Spreader {
 public:
  explicit Spreader(const Problem& p) : p_(p), columns_(p.across.taps * p.x_channels) {
    const int64_t padded = RoundUp(columns_, kLanes<float>);
    weights_.Reserve(p.down.taps * p.y_channels * padded);
    sums_.Reserve(p.across.outputs * padded);
    rows_.Reserve(kTileRows * p.y_channels + kLanes<float>);
    line_.Reserve(p.across.inputs * p.x_channels + kLanes<float>);
  }

  template <typename T>
  void WriteRow(const Member& member, int64_t row) {
    Pack(p_.At<float>(kKernel, member));
    bool has_sums = false;
    for (int64_t tap = 0; tap < p_.down.taps; ++tap) {
      const int64_t source = p_.down.FirstOutputFrom(row, tap);
      if (source == p_.down.outputs || p_.down.InputOf(source, tap) != row) continue;
      Multiply(p_.At<T>(kY, member) + source * p_.across.outputs * p_.y_channels, tap, has_sums);
      has_sums = true;
    }
    const int64_t channels = p_.x_channels, size = p_.across.inputs * channels;
    std::fill_n(line_.data(), size + kLanes<float>, 0);
    if (has_sums) Spread();
    const Epilogue<T> epilogue(p_, member);
    for (int64_t at = 0; at < size; at += channels) {
      epilogue.Write(row * size + at, 0, &line_[at], channels);
    }
  }

 private:
  Panels Weights(int64_t tap) const {
    return {&weights_[tap * p_.y_channels * RoundUp(columns_, kLanes<float>)], int(p_.y_channels),
            columns_};
  }

  void Pack(const float* kernel) {
    if (std::exchange(packed_, kernel) == kernel) return;
    std::vector<float> row(columns_);
    for (int64_t tap = 0; tap < p_.down.taps; ++tap, kernel += columns_ * p_.y_channels) {
      for (int step = 0; step < p_.y_channels; ++step) {
        for (int column = 0; column < columns_; ++column) {
          row[column] = kernel[column * p_.y_channels + step];
        }
        Weights(tap).SetRow(step, row.data());
      }
    }
  }

  template <typename T>
  void Multiply(const T* y, int64_t tap, bool add) const {
    const Panels weights = Weights(tap);
    for (int64_t top = 0, height; top < p_.across.outputs; top += height) {
      height = NextTileRows(p_.across.outputs - top);
      const float* first = rows_.data();
      if constexpr (std::is_same_v<T, float>) {
        first = y + top * p_.y_channels;
      } else {
        WidenPadded(y + top * p_.y_channels, rows_.data(), height * p_.y_channels);
      }
      const float* left[kTileRows];
      for (int row = 0; row < height; ++row) left[row] = first + row * p_.y_channels;
      MultiplyRows(left, height, weights, &sums_[top * weights.padded()], add);
    }
  }

  void Spread() const {
    const int64_t channels = p_.x_channels, pitch = Weights(0).padded();
    for (int64_t tap = 0; tap < p_.across.taps; ++tap) {
      const int64_t end = p_.across.FirstOutputFrom(p_.across.inputs, tap);
      for (int64_t source = p_.across.FirstOutputFrom(0, tap); source < end; ++source) {
        float* to = &line_[p_.across.InputOf(source, tap) * channels];
        const float* from = &sums_[source * pitch + tap * channels];
        for (int64_t c = 0; c < channels; ++c) to[c] += from[c];
      }
    }
  }

  const Problem& p_;
  const int columns_;
  const float* packed_ = nullptr;  // The kernel that `weights_` holds.
  Scratch<float> weights_, sums_, rows_, line_;
};

}  // namespace

void SpreadOntoFewChannels(const Problem& p, Workers& workers) {
  std::vector<std::optional<Spreader>> spreaders(workers.count());
  const int64_t rows = p.down.inputs;
  const double cost = 2 * kProductCost * p.across.outputs * p.kernel_size() / p.down.stride + 100;
  const auto write = [&](int64_t begin, int64_t end, int worker) {
    if (!spreaders[worker]) spreaders[worker].emplace(p);
    for (int64_t index = begin; index < end; ++index) {
      WithImageType(p, [&]<typename T>() {
        spreaders[worker]->WriteRow<T>(p.members[index / rows], index % rows);
      });
    }
  };
  workers.ForRanges(p.members.size() * rows, cost, write, /*grain=*/16);
}

}  // namespace jax_ops::conv
