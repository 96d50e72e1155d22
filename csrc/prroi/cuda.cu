// PrRoI pooling and RoIAlign on CUDA. A thread takes a packet of channels. Every kernel gathers, so
// none needs atomics.
#include "prroi/cuda_bands.cuh"

namespace jax_ops::prroi {
namespace {

// A packet of channels in an array of `places` pixels or bins. If kPacked, it is one access without
// a branch, so that a loop can have several in flight.
template <typename T, bool kPacked>
class Channels {
 public:
  using A = Wide<T>;
  static constexpr int kCount = kPacket<T>;
  using Values = Packet<A, kCount>;

  JAX_OPS_DEVICE Channels(const Problem& p, void* array, int64_t offset, int64_t places,
                          int64_t packet)
      : channel_stride_(!kPacked && p.channels_first ? places : 1),
        place_stride_(!kPacked && p.channels_first ? 1 : p.channels),
        count_(Least<int64_t>(p.channels - packet * kCount, kCount)),
        data_(static_cast<T*>(array) + offset + packet * kCount * channel_stride_) {}

  JAX_OPS_DEVICE Values Load(int64_t place) const {
    const T* from = data_ + place * place_stride_;
    Packet<T> packet;
    if constexpr (kPacked) {
      packet = LoadAligned<Packet<T>>(from);
    } else {
      JAX_OPS_UNROLL
      for (int c = 0; c < kCount; ++c) packet.at[c] = c < count_ ? from[c * channel_stride_] : T{};
    }
    return WidenAll(packet);
  }

  JAX_OPS_DEVICE void Store(int64_t place, const Values& values) const {
    T* to = data_ + place * place_stride_;
    const Packet<T> packet = NarrowAll<T>(values);
    if constexpr (kPacked) {
      StoreAligned(to, packet);
    } else {
      JAX_OPS_UNROLL
      for (int c = 0; c < kCount; ++c) {
        if (c < count_) to[c * channel_stride_] = packet.at[c];
      }
    }
  }

 private:
  int64_t channel_stride_;
  int32_t place_stride_, count_;
  T* data_;
};

// One packet of channels in one bin of a regular box.
template <typename T, bool kPacked>
struct Bin {
  Channels<T, kPacked> map;
  Range rows, columns;
  const Weight<Wide<T>>*down, *across;

  // The sum of sum_tile(rows, columns) over the bin's tiles. Most bins are one tile, and are spared
  // float64, which many cards are slow at.
  template <int kCount, typename SumTile>
  JAX_OPS_DEVICE Packet<Wide<T>, kCount> SumTiles(SumTile sum_tile) const {
    if (rows.end - rows.first <= kTileSide && columns.end - columns.first <= kTileSide) {
      return sum_tile(rows, columns);
    }
    double totals[kCount] = {};
    for (int32_t top = rows.first; top < rows.end; top += kTileSide) {
      for (int32_t left = columns.first; left < columns.end; left += kTileSide) {
        const auto tile = sum_tile(Range{top, Least(top + kTileSide, rows.end)},
                                   Range{left, Least(left + kTileSide, columns.end)});
        JAX_OPS_UNROLL
        for (int index = 0; index < kCount; ++index) totals[index] += tile.at[index];
      }
    }
    Packet<Wide<T>, kCount> rounded;
    JAX_OPS_UNROLL
    for (int index = 0; index < kCount; ++index) rounded.at[index] = Wide<T>(totals[index]);
    return rounded;
  }
};

JAX_OPS_DEVICE int64_t ResultBin(const Problem& p, const Extent& extent, int32_t row,
                                 int32_t column) {
  const int32_t down = p.format.bins_down, across = p.format.bins_across;
  return int64_t{extent.mirrored_down ? down - 1 - row : row} * across +
         (extent.mirrored_across ? across - 1 - column : column);
}

// A team takes a row of bins. Calls visit(kind, make_bin, pooled, bin) for the thread's share of
// each, and then, with the whole block, finish(task).
template <typename T, bool kPacked, typename Visit, typename Finish>
JAX_OPS_DEVICE void ForRowsOfBins(const Problem& p, const Tables<Wide<T>>& tables, int team,
                                  Visit visit, Finish finish) {
  const int64_t tasks = tables.boxes * tables.down.bins, teams = kThreads / team;
  const int64_t packets = CeilDiv(p.channels, kPacket<T>), across = tables.across.bins;
  for (int64_t first = BlockIndex() * teams; first < tasks; first += GridSize() * teams) {
    const int64_t task = first + ThreadIndex() / team;
    const bool has_task = task < tasks && packets > 0;
    const int64_t box = has_task ? task / tables.down.bins : 0;
    const int32_t row = task % tables.down.bins;
    const Extent extent = tables.extents[box];
    RowTables<Wide<T>> own = {};
    if (has_task && extent.kind == Box::kRegular) own = StageRow(tables, box, row, extent, team);
    SyncBlock();
    if (has_task) {
      const auto member = p.members[box / p.boxes];
      const int64_t image_offset = member[kX] + extent.image * p.image_size();
      const int64_t pooled_offset = member[kPooled] + box % p.boxes * p.bins() * p.channels;
      // Neighbouring threads go along the axis that is contiguous in memory.
      const bool by_bins = !kPacked && p.channels_first;
      for (CursorOf<int32_t> at(ThreadIndex() % team, team, by_bins ? across : packets);
           at.row < (by_bins ? packets : across); at.Advance()) {
        const int32_t column = by_bins ? at.column : at.row;
        const int64_t packet = by_bins ? at.row : at.column;
        const auto make_bin = [&] {
          return Bin<T, kPacked>{{p, p.x, image_offset, p.height * p.width, packet},
                                 own.rows,
                                 own.columns[column],
                                 own.down,
                                 own.AcrossIn(column)};
        };
        visit(Box::Kind(extent.kind), make_bin,
              Channels<T, kPacked>(p, p.pooled, pooled_offset, p.bins(), packet),
              ResultBin(p, extent, row, column));
      }
    }
    SyncBlock();
    finish(task);
  }
}

template <typename T, bool kPacked>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    Pool(const __grid_constant__ Problem p, const __grid_constant__ Tables<Wide<T>> tables,
         int team) {
  using Values = typename Channels<T, kPacked>::Values;
  const auto pool = [&](Box::Kind kind, auto make_bin, auto pooled, int64_t place) {
    if (kind == Box::kElsewhere) return;
    Values total = {};
    if (kind == Box::kRegular) {
      const auto bin = make_bin();
      total = bin.template SumTiles<kPacket<T>>([&](Range rows, Range columns) {
        Values tile = {};
        for (int32_t y = rows.first; y < rows.end; ++y) {
          Values line = {};  // Summing each row apart keeps a large tile accurate.
          for (int32_t x = columns.first; x < columns.end; ++x) {
            AddScaled(line, bin.across[x].value, bin.map.Load(y * p.width + x));
          }
          AddScaled(tile, bin.down[y].value, line);
        }
        return tile;
      });
    } else if (kind == Box::kInvalid) {
      JAX_OPS_UNROLL
      for (auto& value : total.at) value = NAN;
    }
    pooled.Store(place, total);
  };
  ForRowsOfBins<T, kPacked>(p, tables, team, pool, [](int64_t) {});
}

// Writes the four derivatives of each row of bins.
template <typename T, bool kPacked>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    DifferentiateRows(const __grid_constant__ Problem p,
                      const __grid_constant__ Tables<Wide<T>> tables, int team, Wide<T>* partials) {
  using A = Wide<T>;
  A sums[4] = {};
  const auto add = [&](Box::Kind kind, auto make_bin, auto pooled, int64_t place) {
    if (kind != Box::kRegular) return;
    const auto bin = make_bin();
    const auto dy = pooled.Load(place);
    const auto of_bin = bin.template SumTiles<4>([&](Range rows, Range columns) {
      Packet<A, 4> tile = {};
      for (int32_t y = rows.first; y < rows.end; ++y) {
        A line = 0, by_left = 0, by_right = 0;
        for (int32_t x = columns.first; x < columns.end; ++x) {
          const auto values = bin.map.Load(y * p.width + x);
          A product = 0;
          JAX_OPS_UNROLL
          for (int c = 0; c < kPacket<T>; ++c) product = Fma(dy.at[c], values.at[c], product);
          line = Fma(bin.across[x].value, product, line);
          by_left = Fma(bin.across[x].by_low, product, by_left);
          by_right = Fma(bin.across[x].by_high, product, by_right);
        }
        tile.at[0] = Fma(bin.down[y].value, by_left, tile.at[0]);
        tile.at[1] = Fma(bin.down[y].by_low, line, tile.at[1]);
        tile.at[2] = Fma(bin.down[y].value, by_right, tile.at[2]);
        tile.at[3] = Fma(bin.down[y].by_high, line, tile.at[3]);
      }
      return tile;
    });
    JAX_OPS_UNROLL
    for (int edge = 0; edge < 4; ++edge) sums[edge] += of_bin.at[edge];
  };
  ForRowsOfBins<T, kPacked>(p, tables, team, add, [&](int64_t task) {
    const bool writes = task < tables.boxes * tables.down.bins && ThreadIndex() % team == 0;
    JAX_OPS_UNROLL
    for (int edge = 0; edge < 4; ++edge) {
      const A total = TeamSum(sums[edge], team);
      if (writes) partials[4 * task + edge] = total;
      sums[edge] = 0;
    }
  });
}

template <typename A>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    AddRows(const __grid_constant__ Problem p, const __grid_constant__ Tables<A> tables,
            const A* partials) {
  for (int64_t box = GridThread(); box < tables.boxes; box += GridThreads()) {
    double sums[4] = {};
    for (int64_t row = box * tables.down.bins; row < (box + 1) * tables.down.bins; ++row) {
      JAX_OPS_UNROLL
      for (int edge = 0; edge < 4; ++edge) sums[edge] += partials[4 * row + edge];
    }
    const int64_t row = p.members[box / p.boxes][kBoxGradient] + box % p.boxes * p.format.columns;
    p.WriteBoxGradient(row, Box::Kind(tables.extents[box].kind), sums);
  }
}

// A warp covers `packet_lanes` packets of channels in adjacent pixels of one band.
struct SpreadPlan {
  int packet_lanes;
  int64_t packet_tiles, band_tiles, tasks;
};

// The warp tests its band's boxes 32 at a time, and visits those that touch its pixels, in order.
template <typename T, bool kPacked>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    Spread(const __grid_constant__ Problem p, const __grid_constant__ TablesOf<Wide<T>> tables,
           Bands bands, SpreadPlan plan) {
  using Array = Channels<T, kPacked>;
  const int pixel_lanes = kWarp / plan.packet_lanes;
  const int64_t pixels = p.height * p.width, band_pixels = bands.rows * p.width;
  for (int64_t task = GridThread() / kWarp; task < plan.tasks; task += GridThreads() / kWarp) {
    const int64_t packet =
        task % plan.packet_tiles * plan.packet_lanes + Lane() % plan.packet_lanes;
    const int64_t tile = task / plan.packet_tiles, band = tile / plan.band_tiles % bands.count;
    const int64_t image = tile / plan.band_tiles / bands.count, member = image / p.format.images;
    const int64_t first = band * band_pixels + tile % plan.band_tiles * pixel_lanes;
    const int64_t last = Least(Least(first + pixel_lanes, (band + 1) * band_pixels), pixels) - 1;
    if (last < first) continue;
    const int64_t pixel = first + Lane() / plan.packet_lanes;
    const bool active = pixel <= last && packet * kPacket<T> < p.channels;
    const int32_t y = pixel / p.width, x = pixel % p.width, own_image = image % p.format.images;
    const Range rows = {int32_t(first / p.width), int32_t(last / p.width + 1)};
    const Range columns = rows.end - rows.first > 1
                              ? Range{0, int32_t(p.width)}
                              : Range{int32_t(first % p.width), int32_t(last % p.width + 1)};
    const int64_t pooled = p.members[member][kPooled];
    const Extent* extents = tables.extents + member * p.boxes;
    const int32_t* list = bands.List(p, member, band);

    typename Array::Values total = {};
    for (int32_t base = FindImage(p, extents, list, own_image);; base += kWarp) {
      const int32_t image_here = ImageAt(p, extents, list, base + Lane());
      const Extent* mine = extents + (image_here == own_image ? list[base + Lane()] : 0);
      const bool touches =
          image_here == own_image && mine->down.Meets(rows) && mine->across.Meets(columns);
      for (uint32_t hits = Ballot(touches); hits && active; hits &= hits - 1) {
        const int64_t index = list[base + LowestBit(hits)], box = member * p.boxes + index;
        const Extent extent = extents[index];
        if (!extent.down.Meets({y, y + 1}) || !extent.across.Meets({x, x + 1})) continue;
        const Array dy(p, p.pooled, pooled + index * p.bins() * p.channels, p.bins(), packet);
        const Range down = tables.down.Bins(box, y), across = tables.across.Bins(box, x);
        const int32_t step = extent.mirrored_across ? -1 : 1;
        for (int32_t row = down.first; row < down.end; ++row) {
          const Wide<T> weight = tables.down.Weights(box, row)[y];
          int64_t bin = ResultBin(p, extent, row, across.first);
          for (int32_t column = across.first; column < across.end; ++column, bin += step) {
            AddScaled(total, weight * tables.across.Weights(box, column)[x], dy.Load(bin));
          }
        }
      }
      if (Ballot(image_here > own_image)) break;
    }
    // A result is dense, so images follow each other through all members.
    if (active) Array(p, p.x, image * p.image_size(), pixels, packet).Store(pixel, total);
  }
}

template <typename T, bool kPacked>
void LaunchSpread(const Problem& p, Stream& stream) {
  const auto [tables, bands] = MakeTablesAndBands<Wide<T>>(p, stream);
  const int64_t packets = CeilDiv(p.channels, kPacket<T>);
  SpreadPlan plan;
  plan.packet_lanes = p.channels_first ? 1 : PowerOfTwo(packets, kWarp);
  plan.packet_tiles = CeilDiv(packets, plan.packet_lanes);
  plan.band_tiles =
      CeilDiv(Least<int64_t>(bands.rows, p.height) * p.width, kWarp / plan.packet_lanes);
  plan.tasks =
      p.members.size() * p.format.images * bands.count * plan.band_tiles * plan.packet_tiles;
  Launch<Spread<T, kPacked>>(stream, GridFor(plan.tasks * kWarp), p, tables, bands, plan);
}

template <typename T, bool kPacked, Pass kPass>
void LaunchByRows(const Problem& p, Stream& stream) {
  using A = Wide<T>;
  const Tables<A> tables = MakeTables<Weight<A>>(p, stream);
  const int64_t packets = CeilDiv(p.channels, kPacket<T>), rows = tables.boxes * tables.down.bins;
  const int team = PowerOfTwo(CeilDiv(packets * tables.across.bins, 2), kThreads);
  const Grid by_rows = {CeilDiv(rows * team, kThreads), kThreads, kRowTablesBytes<A>};
  if constexpr (kPass == Pass::kForward) {
    Launch<Pool<T, kPacked>>(stream, by_rows, p, tables, team);
  } else {
    A* partials = stream.Scratch<A>(4 * rows);
    Launch<DifferentiateRows<T, kPacked>>(stream, by_rows, p, tables, team, partials);
    Launch<AddRows<A>>(stream, GridFor(tables.boxes), p, tables, partials);
  }
}

template <Pass kPass>
void Run(const Problem& p, Stream& stream) {
  WithFloatType(p.dtype, [&]<typename T>() {
    const bool packed =
        !p.channels_first && p.channels % kPacket<T> == 0 && IsAligned(p.x) && IsAligned(p.pooled);
    if constexpr (kPass == Pass::kBackward) {
      packed ? LaunchSpread<T, true>(p, stream) : LaunchSpread<T, false>(p, stream);
    } else {
      packed ? LaunchByRows<T, true, kPass>(p, stream) : LaunchByRows<T, false, kPass>(p, stream);
    }
  });
}

template <Pass kPass>
using Kernels = AllForms<Stream, kPass, Run<kPass>>;
const Kernels<Pass::kForward> forward("prroi_forward", "prroi_pyramid_forward",
                                      "roi_align_forward");
const Kernels<Pass::kBackward> backward("prroi_backward", "prroi_pyramid_backward",
                                        "roi_align_backward");
const Kernels<Pass::kBoxBackward> box_backward("prroi_box_backward", "prroi_pyramid_box_backward",
                                               "roi_align_box_backward");

}  // namespace
}  // namespace jax_ops::prroi
