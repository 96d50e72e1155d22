// A convolution or its transpose as a matrix product, whose left-hand matrix exists only for one
// tile at a time. A task packs its own part of the kernel as it goes, so the packed kernel never
// goes through memory. No sum depends on how the tasks are cut.
#include "common/cpu/scratch.h"
#include "common/cpu/transpose.h"
#include "conv/cpu_epilogue.h"
#include "conv/cpu_forms.h"
#include "conv/cpu_patches.h"
#include "conv/cpu_products.h"

namespace jax_ops::conv {
namespace {

// More would spread the cost of packing the kernel, but push the sums out of L2.
constexpr int64_t kBlockRows = 240;

// Some results of one phase, counted through all members, and some of their channels.
struct Task {
  const Phase* phase;
  int64_t first, count, group, column;
  int columns;
};

template <typename T>
class Block {
 public:
  Block(const Problem& p, bool transposed, const Task& task, float* room)
      : p_(p), transposed_(transposed), task_(task), phase_(*task.phase), room_(room) {}

  static constexpr int64_t kRoom = (kSteps + kBlockRows) * kColumns + kTileRows * kPatchPitch;

  void Run() {
    ListResults();
    const Image source = p_.Source(transposed_);
    const int64_t depth = phase_.taps() * source.channels / p_.groups;
    // A phase without taps still has results to write.
    for (int64_t first = 0; first == 0 || first < depth; first += kSteps) {
      const Panels weights = {room_, int(std::min<int64_t>(depth - first, kSteps)), task_.columns};
      const Patches patches(phase_, source, p_.groups, task_.group, first, weights.steps);
      Pack(patches, weights);
      AddProducts(patches, weights, /*is_first=*/first == 0, /*is_last=*/first + kSteps >= depth);
    }
  }

 private:
  struct Result {
    Corner<T> corner;
    int64_t start;  // In its image.
    int sample;     // Among the block's.
  };

  void ListResults() {
    const Image out = p_.Result(transposed_);
    const Reach &down = phase_.down, &across = phase_.across;
    Cursor at(phase_, task_.first);
    const T* image = nullptr;
    bool is_new = true;
    for (int index = 0; index < task_.count; ++index, is_new = at.Advance(phase_)) {
      if (is_new) {
        const Member member = p_.members[at.sample];
        image = p_.At<T>(p_.Source(transposed_).buffer, member);
        kernel_ = p_.At<float>(kKernel, member);
        epilogues_.emplace_back(p_, member);
      }
      const int64_t y = down.first + at.row * down.result_step;
      const int64_t x = across.first + at.column * across.result_step;
      results_[index] = {{image, at.row * down.source_step, at.column * across.source_step},
                         (y * out.width + x) * out.channels,
                         int(epilogues_.size() - 1)};
    }
  }

  void Pack(const Patches& patches, Panels weights) const {
    const int64_t x_width = p_.x_channels / p_.groups, y_width = p_.y_channels / p_.groups;
    if (transposed_ && weights.columns < weights.padded()) {
      std::fill_n(weights.data, weights.steps * weights.padded(), 0);
    }
    for (const Patches::Piece& piece : patches.pieces()) {
      const int64_t tap = piece.down.number * p_.across.taps + piece.across.number;
      const float* matrix = kernel_ + tap * x_width * p_.y_channels + task_.group * y_width;
      if (!transposed_) {
        for (int row = 0; row < piece.size; ++row) {
          weights.SetRow(piece.to + row,
                         matrix + (piece.channel + row) * p_.y_channels + task_.column);
        }
        continue;
      }
      for (int column = 0; column < weights.columns; column += kPanel<float>) {
        Transpose(matrix + (task_.column + column) * p_.y_channels + piece.channel, p_.y_channels,
                  weights.At(column, piece.to), weights.Width(column),
                  std::min(weights.columns - column, kPanel<float>), piece.size);
      }
    }
  }

  void AddProducts(const Patches& patches, Panels weights, bool is_first, bool is_last) const {
    float *const all_sums = room_ + kSteps * kColumns, *const rows =
                                                           all_sums + kBlockRows * kColumns;
    const int64_t channel =
        task_.group * p_.Result(transposed_).channels / p_.groups + task_.column;
    for (int top = 0, height; top < task_.count; top += height) {
      height = NextTileRows(task_.count - top);
      const Result* results = results_ + top;
      const float* left[kTileRows];
      for (int row = 0; row < height; ++row) {
        left[row] = patches.Find(results[row].corner, rows + row * kPatchPitch);
        if (is_last)
          epilogues_[results[row].sample].AskFor(results[row].start + channel, task_.columns);
      }
      // Sums that are written at once can all use the same few lines.
      float* sums = all_sums + (is_first && is_last ? 0 : top * weights.padded());
      MultiplyRows(left, height, weights, sums, /*add=*/!is_first);
      for (int row = 0; is_last && row < height; ++row) {
        epilogues_[results[row].sample].Write(results[row].start, channel,
                                              sums + row * weights.padded(), task_.columns);
      }
    }
  }

  const Problem& p_;
  const bool transposed_;
  const Task task_;
  const Phase& phase_;
  float* const room_;
  const float* kernel_ = nullptr;
  std::vector<Epilogue<T>> epilogues_;
  Result results_[kBlockRows];
};

}  // namespace

void ConvolveDirectly(Problem p, bool transposed, Workers& workers) {
  // The members that share a kernel make a run, and no block crosses the end of one.
  const int64_t sharing = p.members.GroupBySharing(kKernel), runs = p.members.size() / sharing;
  const std::vector<Phase> phases = PhasesOf(p, transposed);
  const int64_t columns = p.Result(transposed).channels / p.groups;
  const int64_t width = RoundUp(CeilDiv(columns, CeilDiv(columns, kColumns)), kPanel<float>);
  const int64_t across = CeilDiv(columns, width), in_block = phases.size() * p.groups * across;
  // The first phase has the most results. The others have as many blocks, so that blocks which read
  // the same sources run together.
  const int64_t most = sharing * phases[0].pixels();
  const int64_t turns = CeilDiv(workers.count(), runs * in_block);
  const int64_t blocks =
      std::min(RoundUp(CeilDiv(most, kBlockRows), turns), CeilDiv(most, kTileRows));
  const double products =
      1.0 * p.members.size() * p.down.outputs * p.across.outputs * p.kernel_size();

  WorkerScratch<float> rooms(workers);
  const double cost = products * kProductCost + runs * blocks * in_block * 2e3;
  workers.ForEach(runs * blocks * in_block, cost, [&](int64_t number, int worker) {
    const int64_t block = number / in_block % blocks, run = number / in_block / blocks;
    Task task;
    task.phase = &phases[number % in_block / (p.groups * across)];
    task.group = number / across % p.groups;
    task.column = number % across * width;
    task.columns = std::min(width, columns - task.column);
    const int64_t results = sharing * task.phase->pixels(), first = results * block / blocks;
    task.first = run * results + first;
    task.count = results * (block + 1) / blocks - first;
    if (task.count == 0) return;
    WithImageType(p, [&]<typename T>() {
      Block<T>(p, transposed, task, rooms.Reserve(worker, Block<T>::kRoom)).Run();
    });
  });
}

}  // namespace jax_ops::conv
