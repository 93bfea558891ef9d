#include "norm/tiling.h"

#include <algorithm>
#include <cmath>

namespace jax_cudnn::norm {
namespace {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The fewest equal pieces of at most `limit` threads, if the overlap leaves them anything to do.
std::optional<Cut> CutAxis(const Axis& axis, int limit) {
  const int back = axis.back, ahead = axis.ahead, overlap = 2 * ahead;
  if (axis.length <= limit) return Cut{axis.length, 1, back, ahead, static_cast<int>(axis.length)};
  if (limit <= overlap) return std::nullopt;
  const int64_t count = CeilDiv(axis.length - overlap, limit - overlap);
  return Cut{axis.length, count, back, ahead, static_cast<int>(CeilDiv(axis.length - overlap, count)) + overlap};
}

struct View {
  int64_t planes;
  Axis rows, depth, width, channels;
};

// Which of the problem's axes the threads march along.
View ViewOf(const Problem& p) {
  const Axis channels{p.inner};
  if (p.rank == 3) return {p.outer, p.axes[0], p.axes[1], p.axes[2], channels};
  if (p.rank == 2) return {p.outer, p.axes[0], {}, p.axes[1], channels};
  if (p.inner >= 32 && p.axes[0].ahead <= kMaxRowReach) return {p.outer, p.axes[0], {}, {}, channels};
  return {1, {p.outer}, {}, p.axes[0], channels};
}

// Tiles of at most `channels` channels in blocks of at most `threads` threads, with the rows in one segment.
std::optional<Tiling> TileCrossSection(const View& view, int channels, int threads) {
  const Cut across = *CutAxis(view.channels, channels);
  const int places = threads / across.extent;
  const int side = std::max<int64_t>(std::sqrt(places), places / view.width.length);
  const auto depth = CutAxis(view.depth, side);
  const auto width = depth ? CutAxis(view.width, places / depth->extent) : std::nullopt;
  if (!width) return std::nullopt;
  return Tiling{view.planes, view.rows, 1, 0, *depth, *width, across, places / (depth->extent * width->extent)};
}

Tiling WithSegments(Tiling tiling, int64_t segments) {
  constexpr int64_t kMaxSegmentRows = 1 << 20;
  tiling.segment_rows = std::min(CeilDiv(tiling.rows.length, segments), kMaxSegmentRows);
  tiling.segments = CeilDiv(tiling.rows.length, tiling.segment_rows);
  return tiling;
}

// Tiles that fill `threads`, cut from the joined lines of as many segments as `blocks` blocks can take.
std::optional<Tiling> JoinLines(Tiling tiling, int threads, int64_t blocks) {
  const Cut line = tiling.width;
  const int places = threads / tiling.channels.extent;
  if (tiling.depth.length > 1 || line.count == 1) return std::nullopt;
  const int64_t segments = blocks * (places - 2 * line.ahead) / (tiling.planes * line.length * tiling.channels.count);
  tiling = WithSegments(tiling, std::max<int64_t>(segments, 1));
  const int64_t lines = tiling.planes * tiling.segments;
  tiling.width = *CutAxis({lines * line.length, line.back, line.ahead}, places);
  tiling.width.length = line.length, tiling.width.lines = lines, tiling.tiles_per_block = 1;
  return tiling;
}

// How many threads a multiprocessor holds. With no rows to queue, they need few registers.
int ResidentThreads(const Axis& rows) { return rows.ahead ? MaxThreads(CompiledReach(rows.ahead)) : 768; }

// In arbitrary units: waves of blocks, times the steps of each, times the cost of a step.
double EstimateTime(const Tiling& tiling, int element_bytes, int multiprocessors) {
  const int resident = ResidentThreads(tiling.rows) / tiling.block_threads();
  const double waves = CeilDiv(tiling.blocks(), int64_t{multiprocessors} * resident);
  // A tile that takes only some of the channels reads memory in short runs.
  const double run = tiling.channels.extent * element_bytes;
  const double scatter = tiling.channels.count == 1 ? 0 : std::max(8 / run, 32 / run - 0.75);
  const double warps = CeilDiv(resident * tiling.block_threads(), 128);  // Of the busiest of four schedulers.
  return waves * (tiling.steps() + 3) * (1 + scatter) * (2 + warps);
}

}  // namespace

std::optional<Tiling> PlanTiles(const Problem& problem, int multiprocessors) {
  const View view = ViewOf(problem);
  const int64_t cross_window = (2 * view.depth.ahead + 1) * (2 * view.width.ahead + 1);
  if (problem.type == FloatType::kF64 || view.rows.ahead > kMaxRowReach || cross_window > kMaxCrossWindow) {
    return std::nullopt;
  }
  const int element_bytes = problem.type == FloatType::kF32 ? 4 : 2;
  std::optional<Tiling> best;
  double best_time = INFINITY;
  const auto consider = [&](const std::optional<Tiling>& tiling) {
    const double time = tiling ? EstimateTime(*tiling, element_bytes, multiprocessors) : INFINITY;
    if (time < best_time) best = tiling, best_time = time;
  };
  for (int threads = MaxThreads(CompiledReach(view.rows.ahead)); threads >= 128; threads /= 2) {
    for (int channels = 512; channels >= 1; channels /= 2) {
      if (channels > threads || channels >= 2 * problem.inner) continue;
      const auto whole = TileCrossSection(view, channels, threads);
      if (!whole) continue;
      // Segments serve to fill the GPU, and each repeats its neighbors' rows: try a few waves' worth.
      const int64_t per_wave = int64_t{multiprocessors} * (ResidentThreads(view.rows) / threads);
      for (int waves : {0, 1, 2, 3, 4, 8}) {
        const int64_t segments = waves * per_wave * whole->tiles_per_block / whole->tiles();
        consider(WithSegments(*whole, std::max<int64_t>(segments, 1)));
        consider(JoinLines(*whole, threads, waves * per_wave));
      }
    }
  }
  return best;
}

}  // namespace jax_cudnn::norm
