#include "train/run/upcoming_rows.h"

#include <deque>
#include <ranges>
#include <unordered_set>

#include "train/pipeline/schedule.h"

namespace blockdraft {
namespace {

/// Each whole, from its first token on.
TokenLists rows_of(const MicroBatch& batch) {
  TokenLists rows;
  const auto add = [&](const PackedRows& packed, int64_t row) {
    std::vector<int32_t>& tokens = rows.emplace_back(batch.unseen);
    tokens.insert(tokens.end(), packed.tokens.begin() + packed.bounds[row],
                  packed.tokens.begin() + packed.bounds[row + 1]);
  };
  for (int64_t row = 0; row < batch.rows.rows(); ++row) add(batch.rows, row);
  for (const Branch& branch : batch.branches | std::views::reverse) {
    if (!branch.own_tokens().empty()) add(branch.row, 0);
  }
  return rows;
}

/// Lists the tasks as the FeatureQueue does.
class TaskRows {
 public:
  TaskRows(const PipelineInputs& inputs, bool cached)
      : inputs_(inputs), cached_(cached), schedule_(inputs.schedule()), next_step_(inputs.resumed_from) {}

  std::optional<TokenLists> operator()() {
    while (listed_.empty() && next_step_ <= schedule_.steps()) list_next_step();
    if (listed_.empty()) return {};
    const Task task = listed_.front();
    listed_.pop_front();
    if (task.kind == Task::kEvaluate) return rows_of({.rows = inputs_.evaluation.rows_of(task.index)});
    const Dataset& data = inputs_.data;
    const bool is_kept = cached_ && !data.is_long(task.index) && !groups_.insert(data.group_of(task.index)).second;
    return is_kept ? TokenLists() : rows_of(data.micro_batch(task.index));
  }

 private:
  void list_next_step() {
    const int64_t step = next_step_++;
    const int64_t first = inputs_.cluster.rank;
    for (const auto& tasks : {schedule_.training_tasks(step), schedule_.evaluation_tasks_after(step)}) {
      std::ranges::copy_if(tasks, std::back_inserter(listed_), [&](const Task& task) {
        return task.owner >= first && task.owner < first + std::ssize(inputs_.drafters);
      });
    }
  }

  const PipelineInputs& inputs_;
  bool cached_;
  Schedule schedule_;
  int64_t next_step_;
  std::deque<Task> listed_;
  std::unordered_set<int64_t> groups_;
};

}  // namespace

UpcomingRows upcoming_rows(const PipelineInputs& inputs, bool cached) { return TaskRows(inputs, cached); }

}  // namespace blockdraft
