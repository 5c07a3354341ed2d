// Shares tasks between the calling thread and XLA's pool.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "vectors.h"
#include "xla/ffi/api/ffi.h"

namespace onnx2jax {

// What one thread may use during one task. No kernel needs more, whatever the size of its tensors.
constexpr Index kScratchFloats = 320 * 1024;

inline float* thread_scratch() {
  struct alignas(64) Scratch {
    float items[kScratchFloats];
  };
  thread_local std::unique_ptr<Scratch> scratch(new Scratch);
  return scratch->items;
}

// Each thread starts on a range of its own, whose data is likely in its cache, and then helps the others.
class Job {
 public:
  Job(Index tasks, Index threads, std::function<void(Index)> work)
      : tasks_(tasks), ranges_(threads), work_(work) {
    for (Index i = 0; i < threads; ++i) {
      ranges_[i].next = tasks * i / threads;
      ranges_[i].end = tasks * (i + 1) / threads;
    }
  }

  // A thread that comes late finds no task, so it never sees `work_` after the call has returned.
  void take_part(std::size_t first) {
    Index finished = 0;
    for (std::size_t i = 0; i < ranges_.size(); ++i) {
      Range& range = ranges_[(first + i) % ranges_.size()];
      for (Index task; (task = range.next++) < range.end; ++finished) work_(task);
    }
    finished_ += finished;
  }

  bool is_done() const { return finished_ == tasks_; }

 private:
  struct alignas(64) Range {
    std::atomic<Index> next;
    Index end;
  };

  const Index tasks_;
  std::vector<Range> ranges_;
  std::atomic<Index> finished_ = 0;
  const std::function<void(Index)> work_;
};

class Team {
 public:
  // `cost` is about the number of vector instructions. Waking a thread is worth a few thousand.
  Team(xla::ffi::ThreadPool& pool, Index cost) : pool_(pool) {
    constexpr Index kWorthAThread = 30000;
    if (cost >= 2 * kWorthAThread)
      size_ = std::max<Index>(std::min(pool.num_threads(), cost / kWorthAThread), 1);
  }

  // Enough tasks that a thread which starts late holds up nobody.
  Index tasks_wanted() const { return size_ == 1 ? 1 : 6 * size_; }

  template <class Work>
  void run(Index tasks, const Work& work) const {
    Index threads = std::min(size_, tasks);
    if (threads <= 1) {
      for (Index task = 0; task < tasks; ++task) work(task);
      return;
    }
    auto job = std::make_shared<Job>(tasks, threads, std::cref(work));
    for (Index i = 1; i < threads; ++i) pool_.Schedule([job, i] { job->take_part(i); });
    job->take_part(0);
    while (!job->is_done()) std::this_thread::yield();
  }

 private:
  xla::ffi::ThreadPool& pool_;
  Index size_ = 1;
};

}  // namespace onnx2jax
