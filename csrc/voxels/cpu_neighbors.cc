// The table of a convolution between two voxel grids.
#include "common/cpu/simd.h"
#include "common/cpu/workers.h"
#include "common/registry.h"
#include "voxels/cpu_bricks.h"

namespace jax_ops::voxels {
namespace {

// Fills rows of a table of 3x3x3 taps that lie within two bricks each way. It searches all eight,
// since a branch on whether they differ would take longer.
template <bool kInverse>
class CubeFinder {
 public:
  static bool Suits(const Geometry& geometry) {
    return std::ranges::all_of(geometry.sides, [](const WindowSide& side) {
      return side.taps == 3 && side.dilation <= Bricks::kSide / 2;
    });
  }

  CubeFinder(const Geometry& geometry, const Bricks& bricks)
      : sides_(geometry.sides), bricks_(bricks) {
    std::fill_n(&found_[0][0][0], 27, bricks.Empty());
  }

  JAX_OPS_INLINE void Fill(const Row& row, int32_t* entries) {
    const Axis z = ListTaps(0, row[1]), y = ListTaps(1, row[2]), x = ListTaps(2, row[3]);
    Unroll<8>([&](auto corner) JAX_OPS_INLINE_LAMBDA {
      constexpr int i = corner / 4, j = corner / 2 % 2, k = corner % 2;
      found_[i][j][k] =
          bricks_.Find(bricks_.OfCloud(row[0]) + z.bricks[i] + y.bricks[j] + x.bricks[k]);
    });
    Unroll<27>([&](auto tap) JAX_OPS_INLINE_LAMBDA {
      constexpr int i = tap / 9, j = tap / 3 % 3, k = tap % 3;
      const int32_t* brick = found_[z.brick_of[i]][y.brick_of[j]][x.brick_of[k]];
      entries[tap] = brick[z.within[i] + y.within[j] + x.within[k]];
    });
  }

 private:
  struct Axis {
    int64_t bricks[2];
    int64_t brick_of[3], within[3];  // For each tap. Brick 2 is for those that have no cell.
  };

  JAX_OPS_INLINE Axis ListTaps(int axis, int64_t place) const {
    int64_t cells[3];
    Unroll<3>([&](auto tap) JAX_OPS_INLINE_LAMBDA {
      cells[tap] = (kInverse ? OutputReading : InputReadBy)(sides_[axis], place, tap);
    });
    // As an unsigned number, kNoCell comes after all cells.
    const int64_t first = std::min<uint64_t>(std::min<uint64_t>(cells[0], cells[1]), cells[2]);
    const int64_t last = std::max(std::max(cells[0], cells[1]), cells[2]);
    Axis own = {{bricks_.Along(axis, first), bricks_.Along(axis, last)}, {}, {}};
    Unroll<3>([&](auto tap) JAX_OPS_INLINE_LAMBDA {
      const uint64_t step = (cells[tap] >> Bricks::kSideBits) - (first >> Bricks::kSideBits);
      own.brick_of[tap] = std::min<uint64_t>(step | cells[tap] >> 63, 2);
      own.within[tap] = Bricks::Within(axis, cells[tap]);
    });
    return own;
  }

  const std::array<WindowSide, 3> sides_;
  const Bricks& bricks_;
  const int32_t* found_[3][3][3];
};

// Fills rows of any table. It searches each brick that a window reaches once.
class Finder {
 public:
  Finder(const Geometry& geometry, bool inverse, const Bricks& bricks)
      : geometry_(geometry), inverse_(inverse), bricks_(bricks) {
    int64_t size = 1;
    for (int axis = 2; axis >= 0; --axis) {
      Axis& own = axes_[axis];
      own.taps.resize(Taps(axis));
      own.bricks.resize(Taps(axis) + 1);
      own.stride = size;
      size *= Taps(axis) + 1;
    }
    found_.assign(size, bricks.Empty());
  }

  void Fill(const Row& row, int32_t* entries) {
    for (int axis = 0; axis < 3; ++axis) ListTaps(axis, row[axis + 1]);
    const auto& [z, y, x] = axes_;
    for (int64_t i = 1; i <= z.count; ++i) {
      for (int64_t j = 1; j <= y.count; ++j) {
        const int64_t line = bricks_.OfCloud(row[0]) + z.bricks[i] + y.bricks[j];
        for (int64_t k = 1; k <= x.count; ++k) {
          found_[i * z.stride + j * y.stride + k] = bricks_.Find(line + x.bricks[k]);
        }
      }
    }
    for (int64_t i = 0; i < Taps(0); ++i) {
      for (int64_t j = 0; j < Taps(1); ++j) {
        const int32_t* const* line = &found_[z.taps[i].brick + y.taps[j].brick];
        const int64_t within = z.taps[i].within + y.taps[j].within;
        for (int64_t k = 0; k < Taps(2); ++k) {
          *entries++ = line[x.taps[k].brick][within + x.taps[k].within];
        }
      }
    }
  }

 private:
  struct Tap {
    int64_t brick, within;  // Its share of the place in `found_`, and of the place in that brick.
  };

  // The bricks that the taps lie in count from 1. Number 0 is for the taps that have no cell.
  struct Axis {
    std::vector<Tap> taps;
    std::vector<int64_t> bricks;
    int64_t count, stride;
  };

  int64_t Taps(int axis) const { return geometry_.sides[axis].taps; }

  JAX_OPS_INLINE void ListTaps(int axis, int64_t place) {
    const WindowSide side = geometry_.sides[axis];
    Axis& own = axes_[axis];
    int64_t count = 0, last = -1;
    for (int64_t tap = 0; tap < Taps(axis); ++tap) {
      const int64_t cell =
          inverse_ ? OutputReading(side, place, tap) : InputReadBy(side, place, tap);
      const int64_t brick = cell == kNoCell ? last : bricks_.Along(axis, cell);
      count += brick != last;
      own.bricks[count] = last = brick;
      own.taps[tap] = {cell == kNoCell ? 0 : count * own.stride, Bricks::Within(axis, cell)};
    }
    own.count = count;
  }

  const Geometry geometry_;
  const bool inverse_;
  const Bricks& bricks_;
  std::array<Axis, 3> axes_;
  std::vector<const int32_t*> found_;
};

// The source is the fine grid, or the coarse one for the inverse.
void Run(Call& call, Workers& workers) {
  const Geometry geometry = ParseGeometry(call.attributes());
  const bool inverse = call.attributes().Int("inverse");
  const auto& [z, y, x] = geometry.sides;
  Require(1.0 * z.taps * y.taps * x.taps <= INT32_MAX, "there must be fewer than 2^31 taps");
  const int64_t taps = z.taps * y.taps * x.taps;
  const Tensor& source = OfRows(call.NextOperand("source"));
  const Tensor& target = OfRows(call.NextOperand("target"));
  const Tensor& table =
      call.NextResult("table").OfType(DType::kInt32).OfShape({target.shape[0], taps});
  call.Finish();

  const Batch<3> members = BatchOf(call, source, target, table);
  for (int64_t member = 0; member < members.size(); ++member) {
    const Offsets<3> offsets = members[member];
    const Bricks bricks(geometry, inverse, RowsOf(source, offsets[0]));
    const std::span<const Row> rows = RowsOf(target, offsets[1]);
    int32_t* entries = table.As<int32_t>() + offsets[2];
    workers.ForRanges(rows.size(), 20 + taps, [&](int64_t begin, int64_t end, int) {
      const auto fill = [&](auto finder) {
        for (int64_t row = begin; row < end; ++row) {
          if (geometry.Holds(rows[row], !inverse)) {
            finder.Fill(rows[row], entries + row * taps);
          } else {
            std::fill_n(entries + row * taps, taps, -1);
          }
        }
      };
      if (!CubeFinder<false>::Suits(geometry)) return fill(Finder(geometry, inverse, bricks));
      if (inverse) return fill(CubeFinder<true>(geometry, bricks));
      fill(CubeFinder<false>(geometry, bricks));
    });
  }
}

const Registration<Workers> neighbors("voxel_neighbors", Run);

}  // namespace
}  // namespace jax_ops::voxels
