// The kernel's gradient as a matrix product over the pixels of y. A task sums a block of the kernel
// over one share of them.
#include "conv/cpu_forms.h"
#include "conv/cpu_kernel_sums.h"
#include "conv/cpu_patches.h"
#include "conv/cpu_products.h"

namespace jax_ops::conv {
namespace {

constexpr int kPixels = 128;  // At a time.
constexpr int64_t kRoom = kPixels * (kPatchPitch + kColumns) + kSteps * kColumns;

struct Task {
  int64_t first, end;  // Pixels, counted through all members.
  int64_t group, row, column;
  int rows, columns;
};

template <typename T>
void SumBlock(const Problem& p, const Phase& phase, const Task& task, float* room,
              float* gradient) {
  float *const left = room, *const right = left + kPixels * kPatchPitch;
  float* const sums = right + kPixels * kColumns;
  const Patches patches(phase, p.x(), p.groups, task.group, task.row, task.rows);
  const int64_t channel = task.group * p.y_channels / p.groups + task.column;
  const int pitch = RoundUp(task.columns, kLanes<float>);
  Cursor at(phase, task.first);
  const T *x = nullptr, *y = nullptr;
  bool is_new = true;
  for (int64_t first = task.first; first < task.end; first += kPixels) {
    const Panels dy = {right, int(std::min<int64_t>(task.end - first, kPixels)), task.columns};
    for (int pixel = 0; pixel < dy.steps; ++pixel, is_new = at.Advance(phase)) {
      if (is_new) {
        const Member member = p.members[at.sample];
        x = p.At<T>(kX, member), y = p.At<T>(kY, member);
      }
      const Corner<T> corner = {x, at.row * p.down.stride, at.column * p.across.stride};
      patches.Copy(corner, left + pixel * kPatchPitch);
      dy.SetRow(pixel, y + (at.row * p.across.outputs + at.column) * p.y_channels + channel);
    }
    for (int top = 0, height; top < task.rows; top += height) {
      height = NextTileRows(task.rows - top);
      MultiplyColumns(left + top, height, dy, sums + top * pitch, /*add=*/first > task.first);
    }
  }
  for (int row = 0; row < task.rows; ++row) {
    Convert(sums + row * pitch, gradient + (task.row + row) * p.y_channels + channel, task.columns);
  }
}

}  // namespace

void SumKernelGradientDirectly(Problem p, Workers& workers) {
  const int64_t sharing = p.members.GroupBySharing(kKernelGradient);
  const Phase phase = PhasesOf(p, /*transposed=*/false)[0];
  const int64_t pixels = sharing * phase.pixels();
  const int64_t rows = p.taps() * p.x_channels / p.groups, columns = p.y_channels / p.groups;
  const int64_t width = RoundUp(CeilDiv(columns, CeilDiv(columns, kColumns)), kPanel<float>);
  const int64_t down = CeilDiv(rows, kSteps), across = CeilDiv(columns, width);
  const int64_t blocks = p.groups * down * across;
  // Shares give a small kernel enough tasks, and keep a float32 sum short.
  const int64_t wanted = std::max(CeilDiv(32, blocks), pixels / (64 * kPixels));
  const KernelSums sums(p, sharing, std::min(wanted, pixels / kPixels));

  WorkerScratch<float> rooms(workers);
  const double cost = 1.0 * sums.runs() * pixels * (p.kernel_size() * kProductCost + 10 * blocks);
  workers.ForEach(sums.runs() * sums.shares() * blocks, cost, [&](int64_t number, int worker) {
    const int64_t share = number / blocks % sums.shares(), run = number / blocks / sums.shares();
    const int64_t band = number / across % down;
    Task task;
    task.first = run * pixels + pixels * share / sums.shares();
    task.end = run * pixels + pixels * (share + 1) / sums.shares();
    task.group = number / across / down % p.groups;
    task.row = rows * band / down;
    task.rows = rows * (band + 1) / down - task.row;
    task.column = number % across * width;
    task.columns = std::min(width, columns - task.column);
    WithImageType(p, [&]<typename T>() {
      SumBlock<T>(p, phase, task, rooms.Reserve(worker, kRoom), sums.Of(run, share));
    });
  });
  sums.AddShares(workers);
}

}  // namespace jax_ops::conv
