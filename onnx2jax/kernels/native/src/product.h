// Any left-hand side times any right-hand side, in blocks that stay in the cache.
#pragma once

#include "operands.h"
#include "output.h"
#include "threads.h"

namespace onnx2jax {

constexpr Index kBlockRows = 192, kBlockColumns = 256, kBlockDepth = 512, kBlockSegments = 128;
constexpr Index kCachedWords = 64 * 1024;
constexpr Index kBlockSums = kBlockRows * kBlockColumns, kStripCopy = kBlockDepth * kStrip;
static_assert(kBlockSums + kStripCopy + 2 * kBlockRows * kBlockSegments <= kScratchFloats);

// The transposition of another left-hand side, as a gradient to weights needs. Items that lie far apart crowd
// each other out of the cache, so each block is copied, to the scratch after its table.
template <class Source>
struct Turned {
  const Source& source;
  const Index rows = source.segments * source.depth, depth = source.rows;
  static constexpr Index segments = 1, step = kBlockRows + kPanel, kTables = kBlockRows + kBlockDepth;
  static_assert(kBlockSums + kStripCopy + 2 * kTables + kBlockDepth * step <= kScratchFloats);

  void locate(const float** table, Index batch, Span own, Span, Span words) const {
    const float** const lines = table + kBlockRows;
    float* const copy = reinterpret_cast<float*>(table + kTables);
    for (Index row = 0, count; row < own.count; row += count) {
      const Index segment = (own.first + row) / source.depth, first = (own.first + row) % source.depth;
      count = std::min(own.count - row, source.depth - first);
      source.locate(lines, batch, words, {segment, 1}, {first, count});
      for (Index k = 0; k < words.count; ++k)
        for (Index j = 0; j < count; j += kLanes)
          store(copy + k * step + row + j, load(lines[k] + j, count - j));
    }
    for (Index row = 0; row < own.count; ++row) table[row] = copy + row;
  }
};

// A batch goes to rows of the output that follow each other, or for groups of channels, to columns.
template <class Type, class Left, class Right>
class Product {
 public:
  Product(const Left& left, const Right& right, const Output& output, Index batches, bool by_groups)
      : left_(left), right_(right), output_(output), batches_(batches), by_groups_(by_groups) {}

  void run(xla::ffi::ThreadPool& pool) {
    // With few rows, the time goes on reading the weights.
    Team team(pool, batches_ * (left_.rows + 3) * right_.depth * ceil_div(right_.columns, kLanes));
    plan(team.tasks_wanted());
    team.run(tasks(), [this](Index task) { multiply_block(task); });
  }

 private:
  struct Block {
    Index batch;
    Span rows, columns;
  };

  Index tasks() const { return batches_ * rows_.count() * columns_.count(); }

  void plan(Index tasks_wanted) {
    // A few rows read a plain matrix where it lies, so they sweep long runs of a few of its rows at a time.
    bool sweeps = left_.rows <= kTileRows && right_.layout == kByRows;
    rows_ = Pieces::even(left_.rows, kBlockRows, kTileRows);
    // Weights that stay in the cache meet each tile of rows in turn, so memory is written in its own order.
    is_tall_ = left_.rows > 2 * right_.depth && left_.segments <= kBlockSegments &&
               right_.depth <= kBlockDepth && right_.depth * right_.columns <= kCachedWords &&
               right_.layout == kInPanels;
    Index widest = is_tall_ ? right_.columns : sweeps ? kBlockSums / kTileRows : kBlockColumns;
    columns_ = Pieces::even(right_.columns, widest, kStrip);
    while (tasks() < (sweeps ? ceil_div(tasks_wanted, 3) : tasks_wanted)) {
      bool can_split_rows = rows_.size > 4 * kTileRows;
      if (columns_.size > kStrip && (!can_split_rows || (columns_.size >= rows_.size && !is_tall_)))
        columns_ = Pieces::even(right_.columns, round_up(columns_.size / 2, kStrip), kStrip);
      else if (can_split_rows)
        rows_ = Pieces::even(left_.rows, round_up(rows_.size / 2, kTileRows), kTileRows);
      else
        break;
    }
    Index depth = sweeps && right_.columns > kStrip ? 32 : kBlockDepth;  // the same for any team
    words_ =
        left_.depth <= depth ? Pieces{left_.depth, left_.depth} : Pieces::even(left_.depth, depth, kPanel);
    segments_ = Pieces::even(left_.segments, std::clamp<Index>(depth / left_.depth, 1, kBlockSegments));
  }

  // Neighbouring tasks share a part of the larger operand, so that it passes through the cache once.
  Block block_of(Index task) const {
    Index down = rows_.count(), across = columns_.count(), batch = task / (down * across);
    if (left_.rows > right_.columns) return {batch, rows_[task / across % down], columns_[task % across]};
    return {batch, rows_[task % down], columns_[task / down % across]};
  }

  Index parts() const { return segments_.count() * words_.count(); }
  Index first_word(Index part) const {
    return segments_[part / words_.count()].first * left_.depth + words_[part % words_.count()].first;
  }

  // The strip that follows the one at `column`, if it is known and another one.
  Strip strip_after(Index task, const Block& block, Index part, Index column) const {
    if (column + kStrip < block.columns.end())
      return right_.source(block.batch, first_word(part), column + kStrip);
    if (part + 1 < parts()) return right_.source(block.batch, first_word(part + 1), block.columns.first);
    Block next = block_of(std::min(task + 1, tasks() - 1));
    return right_.source(next.batch, 0, next.columns.first);
  }

  void multiply_block(Index task) const {
    const Block block = block_of(task);
    const Span rows = block.rows;
    float *const sums = thread_scratch(), *const copy = sums + kBlockSums;
    auto const table = reinterpret_cast<const float**>(copy + kStripCopy);
    const Index first_row = rows.first + (by_groups_ ? 0 : block.batch * left_.rows);
    const Index first_column = by_groups_ ? block.batch * right_.columns : 0;
    for (Index part = 0, last = parts() - 1; part <= last; ++part) {
      const Span segments = segments_[part / words_.count()], words = words_[part % words_.count()];
      left_.locate(table, block.batch, rows, segments, words);
      const Span terms = {first_word(part), segments.count * words.count};
      const Pieces bands = {rows.count, is_tall_ ? kTileRows : rows.count};
      for (Span band = bands[0]; band.count > 0; band = bands.after(band))
        for (Index column = block.columns.first; column < block.columns.end(); column += kStrip) {
          const Span own = {column, std::min<Index>(kStrip, block.columns.end() - column)};
          const Strip strip = right_.strip(block.batch, terms, own, rows.count > 2 * kTileRows, copy);
          const Strip next = band.count > kTileRows ? strip_after(task, block, part, column) : Strip{};
          Tile tile = {nullptr, segments.count, words.count,           left_.step, strip, sums,
                       kStrip,  part > 0,       table_step(rows.count)};
          for (Index row = band.first; row < band.end(); row += kTileRows) {
            const Index count = std::min<Index>(kTileRows, rows.count - row);
            tile.starts = table + row;
            if (last) tile.sums = sums + (column - block.columns.first) * rows_.size + row * kStrip;
            tile.look_ahead(next, row);
            if (is_tall_ && !by_groups_) {  // it fetches its share of the next tile of rows instead
              const float* tensor = output_.residual ? output_.residual : output_.y;
              tile.ahead = tensor + (first_row + row + kTileRows) * output_.step + column * kTileRows;
              tile.ahead_step = ceil_div(kTileRows * own.count, terms.count);
              tile.second_ahead = output_.y - tensor;
            }
            multiply<Type>(tile, count, own.count);
            if (part == last)
              output_.write(tile.sums, kStrip, first_row + row, count, first_column + column, own.count);
          }
        }
    }
  }

  const Left& left_;
  const Right& right_;
  const Output& output_;
  const Index batches_;
  const bool by_groups_;
  bool is_tall_ = false;
  Pieces rows_{}, columns_{};    // of the output, one piece for each task
  Pieces segments_{}, words_{};  // of the sum: several whole segments at a time, or part of one
};

template <class Type, class Left, class Right>
void multiply_all(xla::ffi::ThreadPool& pool, const Left& left, const Right& right, const Output& output,
                  Index batches, bool by_groups) {
  Product<Type, Left, Right>(left, right, output, batches, by_groups).run(pool);
}

}  // namespace onnx2jax
