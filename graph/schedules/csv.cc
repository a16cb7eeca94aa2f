#include "graph/schedules/csv.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "base/text.h"
#include "graph/schedules/csv_cells.h"
#include "graph/schedules/playback.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using Cell = CsvRow::Cell;
using Tally = std::map<int, int>;

int most_common(const Tally& tally) {
  return std::ranges::max_element(tally, {}, &Tally::value_type::second)->first;
}

// How many numbers, from 0, are really in use. A higher one, with under half of the usual actions,
// is more likely a slip than a stage or micro-batch that lacks all the others.
int count_in_use(const Tally& tally) {
  const int usual = tally.at(most_common(tally));
  auto last = tally.rbegin();
  while (2 * last->second < usual) ++last;
  return last->first + 1;
}

// The file's "stage" is a chunk, and its row a stage. Errors use the file's words.
class Table {
 public:
  Table(std::string_view text, const std::string& path)
      : path_(path), rows_(read_csv_rows(text, path)) {}

  ScheduleChoice check() {
    count_numbers();
    ScheduleChoice choice{.name = path_, .written_micro_batches = micro_batches_};
    for (int chunk = 0; chunk < chunks_; ++chunk) choice.stage_of_chunk.push_back(home_of(chunk));
    choice.written.resize(rows_.size());
    for (int stage = 0; stage < std::ssize(rows_); ++stage) {
      for (const Cell& cell : rows_[stage].cells) {
        check_place(stage, cell, choice);
        record(stage, cell);
        choice.written[stage].push_back(cell.action);
        choice.splits_backward |= cell.action.kind == Action::kInput;
      }
    }
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      check_complete(chunk, choice.stage_of_chunk[chunk]);
    }
    check_progress(choice);
    return choice;
  }

 private:
  static constexpr int kNowhere = 0;

  [[noreturn]] void fail(const std::string& cause) const {
    throw InputError(fmt::format("{}: {}", printable(path_), cause));
  }

  [[noreturn]] void fail(int stage, int column, const std::string& cause) const {
    refuse_cell(path_, rows_[stage].number, column, cause);
  }

  int column_of(const Action& action) const {
    const auto found = columns_.find({action.chunk, action.kind, action.micro_batch});
    return found == columns_.end() ? kNowhere : found->second;
  }

  void count_numbers() {
    if (rows_.empty()) fail("this schedule is empty. Write a row for each rank, as in 0F0,0B0.");
    Tally chunks;
    Tally micro_batches;
    for (int stage = 0; stage < std::ssize(rows_); ++stage) {
      if (rows_[stage].cells.empty()) fail(stage, 1, "this row has no F, B, I or W.");
      for (const Cell& cell : rows_[stage].cells) {
        ++stages_of_chunk_[cell.action.chunk][stage];
        if (cell.action.kind == Action::kWeight) continue;  // so that B and I weigh the same
        ++chunks[cell.action.chunk];
        ++micro_batches[cell.action.micro_batch];
      }
    }
    if (chunks.empty()) fail(0, 1, "this row has no F, B or I.");
    chunks_ = count_in_use(chunks);
    micro_batches_ = count_in_use(micro_batches);
  }

  int home_of(int chunk) const {
    const auto stages = stages_of_chunk_.find(chunk);
    if (stages != stages_of_chunk_.end()) return most_common(stages->second);
    const auto& [next_chunk, next_stages] = *stages_of_chunk_.upper_bound(chunk);
    const int stage = next_stages.begin()->first;
    const auto next = std::ranges::find(rows_[stage].cells, next_chunk,
                                        [](const Cell& cell) { return cell.action.chunk; });
    fail(stage, next->column,
         fmt::format("{} is of stage {}, but stage {} is missing. Number the stages from 0.",
                     name_of(next->action), next_chunk, chunk));
  }

  void check_place(int stage, const Cell& cell, const ScheduleChoice& choice) const {
    const auto check_number = [&](std::string_view noun, int number, int count) {
      if (number < count) return;
      fail(stage, cell.column,
           fmt::format("{0} is of {1} {2}, whose other actions are missing. The last {1} that has "
                       "its actions is {3}.",
                       name_of(cell.action), noun, number, count - 1));
    };
    check_number("stage", cell.action.chunk, chunks_);
    check_number("micro-batch", cell.action.micro_batch, micro_batches_);
    const int home = choice.stage_of_chunk[cell.action.chunk];
    if (home == stage) return;
    fail(stage, cell.column,
         fmt::format("{} is of stage {}, which row {} has. A stage belongs to one rank.",
                     name_of(cell.action), cell.action.chunk, rows_[home].number));
  }

  void record(int stage, const Cell& cell) {
    const Action& action = cell.action;
    if (const int column = column_of(action); column != kNowhere) {
      fail(stage, cell.column,
           fmt::format("{} is repeated: column {} has it too.", name_of(action), column));
    }
    for (const Action::Kind kind : {Action::kBackward, Action::kInput, Action::kWeight}) {
      const Action other{action.chunk, kind, action.micro_batch};
      const bool overlaps = action.kind != Action::kForward &&
                            (kind == Action::kBackward || action.kind == Action::kBackward);
      if (!overlaps || column_of(other) == kNowhere) continue;
      fail(stage, cell.column,
           fmt::format("{} repeats the work of {} in column {}. B is the whole backward: write "
                       "either B, or I and W.",
                       name_of(action), name_of(other), column_of(other)));
    }
    columns_[{action.chunk, action.kind, action.micro_batch}] = cell.column;
  }

  void check_complete(int chunk, int stage) const {
    for (int micro_batch = 0; micro_batch < micro_batches_; ++micro_batch) {
      const auto column = [&](Action::Kind kind) { return column_of({chunk, kind, micro_batch}); };
      const auto require = [&](Action::Kind kind, int after) {
        if (column(kind) == kNowhere) refuse_missing({chunk, kind, micro_batch}, stage, after);
      };
      require(Action::kForward, kNowhere);
      if (column(Action::kInput) == kNowhere && column(Action::kWeight) == kNowhere) {
        require(Action::kBackward, column(Action::kForward));
      } else {
        require(Action::kInput, column(Action::kForward));
        require(Action::kWeight, column(Action::kInput));
      }
    }
  }

  // Points between the action's neighbours in its row, at an empty cell if there is one.
  [[noreturn]] void refuse_missing(const Action& action, int stage, int after) const {
    after = std::max(after, column_of({action.chunk, action.kind, action.micro_batch - 1}));
    const int before = column_of({action.chunk, action.kind, action.micro_batch + 1});
    const std::vector<int>& empty = rows_[stage].empty_columns;
    const auto gap = std::ranges::upper_bound(empty, after);
    const bool in_gap = gap != empty.end() && (before == kNowhere || *gap < before);
    fail(stage, in_gap ? *gap : after + 1,
         fmt::format("{} is missing, and belongs about here. Each stage needs an F, and a B or an "
                     "I and a W, for each of the {}.",
                     name_of(action), counted(micro_batches_, "micro-batch")));
  }

  void check_progress(const ScheduleChoice& choice) const {
    const Pipeline pipeline{static_cast<int>(rows_.size()), choice.stage_of_chunk, micro_batches_};
    std::string waits;
    for (const Playback::Wait& wait : play(pipeline, choice.written).cycle) {
      const Cell& cell = rows_[wait.stage].cells[wait.position];
      Action needed = wait.needs;
      if (column_of(needed) == kNowhere) needed.kind = Action::kBackward;
      const int other = choice.stage_of_chunk[needed.chunk];
      waits += fmt::format(
          "\n  rank {} waits at {} (row {}, column {}) for rank {} to run {} (row {}, column {})",
          wait.stage, name_of(cell.action), rows_[wait.stage].number, cell.column, other,
          name_of(needed), rows_[other].number, column_of(needed));
    }
    if (waits.empty()) return;
    fail(
        fmt::format("this schedule deadlocks, in a cycle of waits:{}\nMove one of the awaited "
                    "actions before the one at which its rank waits.",
                    waits));
  }

  const std::string& path_;
  std::vector<CsvRow> rows_;
  int chunks_ = 0;
  int micro_batches_ = 0;
  std::map<int, Tally> stages_of_chunk_;
  std::map<std::tuple<int, Action::Kind, int>, int> columns_;
};

}  // namespace

bool is_schedule_file(std::string_view name) {
  return name.find_first_of("./") != std::string_view::npos;
}

ScheduleChoice schedule_from_csv(std::string_view text, const std::string& path) {
  return Table(text, path).check();
}

std::string schedule_to_csv(const Pipeline& pipeline, const StageActions& actions) {
  const Playback playback =
      play({pipeline.stages, pipeline.stage_of_chunk, pipeline.micro_batches}, actions);
  std::string text;
  for (size_t stage = 0; stage < actions.size(); ++stage) {
    int64_t column = 0;
    for (size_t i = 0; i < actions[stage].size(); ++i) {
      const int64_t start = playback.times[stage].at(i).start;
      text.append(start - column, ',').append(name_of(actions[stage][i]));
      column = start;
    }
    text += '\n';
  }
  return text;
}

}  // namespace sortie
