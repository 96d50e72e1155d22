// The blend of rows that pooling and interpolation are made of, on CUDA. A thread takes a packet of
// channels. The transpose sorts the table's entries by the row that they name, so it gathers too,
// in a fixed order. The convolutions' lists would not do: here, many entries name each row.
#include "common/cuda/sort.cuh"
#include "common/cuda/sums.cuh"
#include "sparse_conv/problem.h"

namespace jax_ops::sparse_conv {
namespace {

template <typename T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks) Blend(const __grid_constant__ Problem p) {
  using A = Wide<T>;
  const int64_t rows = p.members.size() * p.y_rows, channels = p.x_channels;
  for (Cursor at(GridThread(), GridThreads(), CeilDiv(channels, kPacket<T>)); at.row < rows;
       at.Advance()) {
    const auto offsets = p.members[at.row / p.y_rows];
    const int64_t first = at.row % p.y_rows * p.taps, left = at.column * kPacket<T>;
    const int32_t* entries = p.table + offsets[kTable] + first;
    const A* weights = static_cast<const A*>(p.weight) + offsets[kWeight] + first;
    const T* x = static_cast<const T*>(p.x) + offsets[kX] + left;
    const Window window = WindowOf<kPacket<T>>(left, channels);
    Packet<A, kPacket<T>> sums = {};
    for (int64_t tap = 0; tap < p.taps; ++tap) {
      if (!p.IsRow(entries[tap])) continue;
      AddScaled(sums, weights[tap], WidenAll(LoadPacket(x + entries[tap] * channels, window)));
    }
    StorePacket(static_cast<T*>(p.y) + at.row * channels + left, NarrowAll<T>(sums), window);
  }
}

// An item's key is a row of x, numbered through all members, and its value is an entry's place in
// the member's table. Absent entries get the key after the last row.
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    ListEntries(const __grid_constant__ Problem p, Keyed* items) {
  const int64_t members = p.members.size(), size = p.y_rows * p.taps;
  for (Cursor at(GridThread(), GridThreads(), size); at.row < members; at.Advance()) {
    const int32_t entry = p.table[p.members[at.row][kTable] + at.column];
    const int64_t key = p.IsRow(entry) ? at.row * p.x_rows + entry : members * p.x_rows;
    items[at.row * size + at.column] = {uint32_t(key), uint32_t(at.column)};
  }
}

// Where the sorted items of each row start, and where those of the last one end.
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    FindStarts(const Keyed* items, int32_t size, int64_t rows, int32_t* starts) {
  for (int64_t row = GridThread(); row <= rows; row += GridThreads()) {
    int32_t low = 0, high = size;
    while (low < high) {
      const int32_t middle = low + (high - low) / 2;
      items[middle].key < row ? low = middle + 1 : high = middle;
    }
    starts[row] = low;
  }
}

// A block takes `width` packets of the result. Its rows of threads share out their items.
template <typename T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    BlendTransposed(const __grid_constant__ Problem p, const Keyed* items, const int32_t* starts,
                    int width) {
  using A = Wide<T>;
  const int64_t channels = p.x_channels, in_row = CeilDiv(channels, kPacket<T>);
  const int64_t tasks = p.members.size() * p.x_rows * in_row;
  for (int64_t first = int64_t{BlockIndex()} * width; first < tasks; first += GridSize() * width) {
    const int64_t task = first + ThreadIndex() % width;
    const int64_t row = task / in_row, left = task % in_row * kPacket<T>;
    const Window window = WindowOf<kPacket<T>>(left, channels);
    Packet<A, kPacket<T>> sums = {};
    if (task < tasks) {
      const auto offsets = p.members[row / p.x_rows];
      const A* weights = static_cast<const A*>(p.weight) + offsets[kWeight];
      const T* y = static_cast<const T*>(p.y) + offsets[kY] + left;
      const uint32_t end = starts[row + 1];
      for (uint32_t at = uint32_t(starts[row]) + ThreadIndex() / width; at < end;
           at += kThreads / width) {
        const uint32_t place = items[at].value;
        const T* source = y + place / uint32_t(p.taps) * channels;
        AddScaled(sums, weights[place], WidenAll(LoadPacket(source, window)));
      }
    }
    sums = ColumnSum(sums, width);
    if (task < tasks && ThreadIndex() < width) {
      StorePacket(static_cast<T*>(p.x) + row * channels + left, NarrowAll<T>(sums), window);
    }
  }
}

void RunForward(Call& call, Stream& stream) {
  const Problem p = ParseBlend(call, false);
  WithFloatType(p.dtype, [&]<typename T>() {
    Launch<Blend<T>>(stream,
                     GridFor(p.members.size() * p.y_rows * CeilDiv(p.x_channels, kPacket<T>)), p);
  });
}

void RunTransposed(Call& call, Stream& stream) {
  const Problem p = ParseBlend(call, true);
  const int64_t rows = p.members.size() * p.x_rows, size = p.members.size() * p.y_rows * p.taps;
  if (rows * p.x_channels == 0) return;
  Require(rows <= INT32_MAX && size <= INT32_MAX,
          "on CUDA, there must be fewer than 2^31 rows, and fewer than 2^31 entries in the tables");
  Keyed* unsorted = stream.Scratch<Keyed>(size);
  int32_t* starts = stream.Scratch<int32_t>(rows + 1);
  Launch<ListEntries>(stream, GridFor(size), p, unsorted);
  const Keyed* items = SortByKey(unsorted, size, rows, stream);
  Launch<FindStarts>(stream, GridFor(rows + 1), items, size, rows, starts);
  WithFloatType(p.dtype, [&]<typename T>() {
    const int64_t packets = rows * CeilDiv(p.x_channels, kPacket<T>);
    const int width = ColumnsFor(packets, size / rows);
    Launch<BlendTransposed<T>>(
        stream, {CeilDiv(packets, width), kThreads, kThreads * kPacket<T> * sizeof(Wide<T>)}, p,
        items, starts, width);
  });
}

const Registration<Stream> forward("blend_forward", RunForward);
const Registration<Stream> transposed("blend_transposed", RunTransposed);

}  // namespace
}  // namespace jax_ops::sparse_conv
