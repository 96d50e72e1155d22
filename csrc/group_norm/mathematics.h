// GroupNorm + SiLU on one value or a vector of them, and the step from sums to groups.
// The including file supplies Fma(V, V, V), Quotient(V, V) and OnePlusExpOfMinus(V).
//
// Both passes first take two sums for each channel over each chunk of positions, in the wide type.
// These are merged in float64, in a fixed order, and a second sweep writes the result.
#pragma once

#include <cmath>

#include "group_norm/problem.h"

namespace jax_ops::group_norm {

// The four sweeps.
enum class Work { kMoments, kOutput, kGradientSums, kInputGradient };

JAX_OPS_SHARED constexpr bool IsSum(Work work) {
  return work == Work::kMoments || work == Work::kGradientSums;
}

template <typename V>
struct Sums {
  V first = {}, second = {};
};

// A typical value of a chunk: the median of three rows, at places that are seldom an image's
// border. read(row) loads one V.
template <typename Read>
JAX_OPS_SHARED auto Pivot(int64_t rows, Read read) {
  const auto a = read(rows * 2 / 7), b = read(rows * 3 / 7), c = read(rows * 5 / 7);
  const auto low = a < b ? a : b, high = a < b ? b : a;
  return c < low ? low : high < c ? high : c;
}

// Sums about the pivot, so that a large mean does not cancel in them.
template <typename V>
JAX_OPS_SHARED void AddMoments(Sums<V>& sums, V x, V pivot) {
  const V offset = x - pivot;
  sums.first = sums.first + offset;
  sums.second = Fma(offset, offset, sums.second);
}

// Adds a chunk's moments, whose pivot lies `step` above that of the total.
JAX_OPS_SHARED void MergeMoments(Sums<double>& total, Sums<double> chunk, double count,
                                 double step) {
  total.first += chunk.first + count * step;
  total.second += chunk.second + step * (2 * chunk.first + count * step);
}

// From moments about a pivot to the mean, and the sum of squares about that.
JAX_OPS_SHARED Sums<double> CentreMoments(Sums<double> total, double count, double pivot) {
  const double step = total.first / count, squares = total.second - step * total.first;
  return {pivot + step, fabs(squares)};  // Rounding may leave it just below zero.
}

// One channel of one sample, or a vector of them.
template <typename V>
struct Channel {
  V centre, gain, bias;

  JAX_OPS_SHARED V Output(V x) const {
    const V z = Fma(x - centre, gain, bias);
    return Quotient(z, OnePlusExpOfMinus(z));
  }

  // The gradient before the SiLU.
  JAX_OPS_SHARED V Cotangent(V x, V dy) const {
    const V z = Fma(x - centre, gain, bias), sigmoid = Quotient(V(1.0f), OnePlusExpOfMinus(z));
    return dy * Fma(z * sigmoid, V(1.0f) - sigmoid, sigmoid);
  }

  // The sums are the gradients of the bias and of the gain.
  JAX_OPS_SHARED void AddGradients(Sums<V>& sums, V x, V dz) const {
    sums.first = sums.first + dz;
    sums.second = Fma(dz, x - centre, sums.second);
  }

  // `corrections` come from FinishGradients.
  JAX_OPS_SHARED V InputGradient(V x, V dz, Sums<V> corrections) const {
    return Fma(dz, gain, Fma(x - centre, corrections.second, corrections.first));
  }
};

// read(pointer) loads one V.
template <typename A, typename Read>
JAX_OPS_SHARED auto ReadChannel(const Problem& p, const Member& member, Read read) {
  return Channel<decltype(read(static_cast<const A*>(nullptr)))>{
      read(p.Row<A>(kStatistics, member, kCentre)), read(p.Row<A>(kStatistics, member, kGain)),
      read(p.Row<A>(kBias, member))};
}

// The channels of a group that one thread takes, and how to add a value over the group's threads.
template <typename Add>
struct Share {
  int64_t first, end, step;
  Add add;
};

// `totals` has each channel's CentreMoments.
template <typename A, typename Add>
JAX_OPS_SHARED void FinishStatistics(const Problem& p, const Member& member,
                                     const Sums<double>* totals, Share<Add> share) {
  const A* shift = p.Row<A>(kShift, member);
  double sum = 0, squares = 0;
  for (int64_t c = share.first; c < share.end; c += share.step) sum += totals[c].first + shift[c];
  const double mean = share.add(sum) / p.group_width();
  for (int64_t c = share.first; c < share.end; c += share.step) {
    const double offset = totals[c].first + shift[c] - mean;
    squares += totals[c].second / p.positions + offset * offset;
  }
  const double variance = share.add(squares) / p.group_width();
  // Squares that overflowed must not pass for a gain of zero.
  const double inverse_deviation = variance < INFINITY ? 1 / sqrt(variance + p.epsilon) : NAN;
  for (int64_t c = share.first; c < share.end; c += share.step) {
    const double centre = mean - shift[c];
    p.Row<A>(kStatistics, member, kCentre)[c] = A(centre);
    p.Row<A>(kStatistics, member, kInverseDeviation)[c] = A(inverse_deviation);
    p.Row<A>(kStatistics, member, kGain)[c] = A(inverse_deviation * p.Row<A>(kScale, member)[c]);
    p.Row<A>(kStatistics, member, kNormalisedMean)[c] =
        A((totals[c].first - centre) * inverse_deviation);
  }
}

// `totals` has each channel's AddGradients. `corrections` gets two rows, for InputGradient.
template <typename A, typename Add>
JAX_OPS_SHARED void FinishGradients(const Problem& p, const Member& member,
                                    const Sums<double>* totals, Share<Add> share, A* corrections) {
  const auto statistic = [&](int row, int64_t c) -> double {
    return p.Row<A>(kStatistics, member, row)[c];
  };
  Sums<double> sums;
  for (int64_t c = share.first; c < share.end; c += share.step) {
    sums.first += statistic(kGain, c) * totals[c].first;
    sums.second += statistic(kGain, c) * totals[c].second * statistic(kInverseDeviation, c);
  }
  // What a channel's dx sums to through the group's mean and, for each unit of normalised mean,
  // through its variance.
  const double by_mean = -share.add(sums.first) / p.group_width();
  const double by_variance = -share.add(sums.second) / p.group_width();
  for (int64_t c = share.first; c < share.end; c += share.step) {
    corrections[c] = A(by_mean / p.positions);
    corrections[p.channels + c] = A(by_variance / p.positions * statistic(kInverseDeviation, c));
    p.Row<A>(kGradients, member, kByScale)[c] =
        A(totals[c].second * statistic(kInverseDeviation, c));
    p.Row<A>(kGradients, member, kByBias)[c] = A(totals[c].first);
    p.Row<A>(kGradients, member, kByShift)[c] = A(statistic(kGain, c) * totals[c].first + by_mean +
                                                  statistic(kNormalisedMean, c) * by_variance);
  }
}

}  // namespace jax_ops::group_norm
