// For the map's gradient: the boxes that touch each band of an image's rows, in their own order.
#pragma once

#include <utility>

#include "prroi/cuda_tables.cuh"

namespace jax_ops::prroi {

// A band's list has the boxes of all a member's images, by image. So a box takes one place in each
// list, however many images there are.
struct Bands {
  static constexpr int32_t kEnd = INT32_MAX;  // In the places that are left over.

  int32_t rows, count;  // Of a band, and of an image.
  int32_t* lists;       // (members, count, boxes)

  JAX_OPS_DEVICE int32_t* List(const Problem& p, int64_t member, int64_t band) const {
    return lists + (member * count + band) * p.boxes;
  }
};

// A warp lists one band of one image, after counting the boxes of the images before it.
static __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    ListBands(const __grid_constant__ Problem p, const Extent* all, Bands bands, int64_t tasks) {
  for (int64_t task = GridThread() / kWarp; task < tasks; task += GridThreads() / kWarp) {
    const int64_t member = task / bands.count / p.format.images;
    const int32_t band = task % bands.count, image = task / bands.count % p.format.images;
    const Extent* extents = all + member * p.boxes;
    const auto image_of = [&](int32_t box) {
      const Range rows = {band * bands.rows, (band + 1) * bands.rows};
      return box < p.boxes && extents[box].down.Meets(rows) ? extents[box].image : Bands::kEnd;
    };
    int32_t size = 0;
    for (int32_t base = 0; image > 0 && base < p.boxes; base += kWarp) {
      size += CountBits(Ballot(image_of(base + Lane()) < image));
    }
    int32_t* list = bands.List(p, member, band);
    for (int32_t base = 0; base < p.boxes; base += kWarp) {
      const bool is_own = image_of(base + Lane()) == image;
      const uint32_t own = Ballot(is_own);
      if (is_own) list[size + CountEarlier(own)] = base + Lane();
      size += CountBits(own);
    }
    if (image < p.format.images - 1) continue;
    for (int32_t place = size + Lane(); place < p.boxes; place += kWarp) list[place] = Bands::kEnd;
  }
}

// The image of the box at a place in a list, or kEnd.
JAX_OPS_DEVICE int32_t ImageAt(const Problem& p, const Extent* extents, const int32_t* list,
                               int32_t place) {
  return place < p.boxes && list[place] != Bands::kEnd ? extents[list[place]].image : Bands::kEnd;
}

// A place at most a warp before the image's first. The whole warp searches, in 32 parts at a time.
JAX_OPS_DEVICE int32_t FindImage(const Problem& p, const Extent* extents, const int32_t* list,
                                 int32_t image) {
  int32_t start = 0;
  for (int32_t size = image > 0 ? p.boxes : 0; size > kWarp;) {
    size = CeilDiv(size, kWarp);
    const int32_t last = start + (Lane() + 1) * size - 1;
    start += size * CountBits(Ballot(ImageAt(p, extents, list, last) < image));
  }
  return start;
}

// The lists share the weights' scratch, since a stored program has no room for one more array.
template <typename A>
std::pair<TablesOf<A>, Bands> MakeTablesAndBands(const Problem& p, Stream& stream) {
  Bands bands = {};
  bands.rows = Greatest<int64_t>(4, CeilDiv(kWarp, Greatest<int64_t>(p.width, 1)));
  bands.count = CeilDiv(p.height, bands.rows);
  const TablesOf<A> tables = MakeTables<A>(p, stream, p.members.size() * bands.count * p.boxes);
  if (!stream.is_rehearsal()) {
    bands.lists =
        reinterpret_cast<int32_t*>(tables.down.weights + tables.boxes * tables.down.WeightsInBox());
  }
  const int64_t tasks = p.members.size() * p.format.images * bands.count;
  Launch<ListBands>(stream, GridFor(tasks * kWarp), p, tables.extents, bands, tasks);
  return {tables, bands};
}

}  // namespace jax_ops::prroi
