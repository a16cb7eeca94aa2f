#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <queue>

#include "base/text.h"
#include "carrier/folder/room.h"
#include "drivers/train/outputs_file.h"
#include "proto/views.h"
#include "runtime/io/safetensors.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr int64_t kGatherBytes = 1 << 20;
constexpr int64_t kNowhere = -1;

// The header needs the row counts, so pieces wait in a spool file until the run ends. There each
// follows a Record. The records of one fetch and replica form a chain, so an endless stream needs
// no index in memory.
struct Record {
  int64_t next = kNowhere;
  int64_t step = 0;
  int64_t bytes = 0;
};

struct Chain {
  int64_t first = kNowhere;
  int64_t last = kNowhere;
};

struct Output {
  std::string name;
  TensorType type;
  int64_t bytes = 0;
  std::vector<Chain> chains;  // by replica

  // Of a tensor without rows, only the first replica's last value is kept.
  std::string whole;

  // Of one row, or of a whole tensor that has none.
  int64_t unit_bytes() const {
    return with_rows(type.shape, 1).elements() * static_cast<int64_t>(size_of(type.dtype));
  }
};

// Gathers small pieces into large writes.
class TensorStream {
 public:
  TensorStream(SafetensorsWriter& writer, int entry) : writer_(writer), entry_(entry) {}

  void copy(const File& from, Range bytes) {
    while (bytes.size > 0) {
      const int64_t held = std::ssize(buffer_);
      const int64_t count = std::min(bytes.size, kGatherBytes - held);
      buffer_.resize(held + count);
      from.read(bytes.begin, std::span(buffer_).subspan(held));
      bytes = {bytes.begin + count, bytes.size - count};
      if (std::ssize(buffer_) == kGatherBytes) flush();
    }
  }

  void flush() {
    writer_.write(entry_, written_, buffer_);
    written_ += std::ssize(buffer_);
    buffer_.clear();
  }

 private:
  SafetensorsWriter& writer_;
  int entry_;
  int64_t written_ = 0;
  std::vector<std::byte> buffer_;
};

class OutputsFile final : public ResultFile {
 public:
  OutputsFile(const plan::Plan& plan, std::string path) : path_(std::move(path)) {
    for (const plan::Fetch& fetch : plan.fetches()) {
      outputs_.push_back({.name = fetch.name(),
                          .type = {dtype_of(fetch.dtype()), shape_from(fetch.shape())},
                          .chains = std::vector<Chain>(replicas_of(plan))});
    }
    SafetensorsWriter::check_names(entries());
  }

  void take(const wire::Result& piece) override {
    const wire::Result::Rows& rows = piece.rows();
    if (!piece.has_rows() || rows.fetch() < 0 || rows.fetch() >= std::ssize(outputs_) ||
        rows.replica() < 0 || rows.replica() >= std::ssize(outputs_[rows.fetch()].chains)) {
      throw RunError(about_file(path_, "a rank sent a piece that belongs to no fetch."));
    }
    Output& output = outputs_[rows.fetch()];
    const int64_t bytes = std::ssize(piece.data());
    if (bytes == 0) return;
    if (has_rows(output.type.shape)) {
      spool(output.chains[rows.replica()], rows.step(), piece.data());
      output.bytes += bytes;
    } else if (rows.replica() == 0) {
      if (std::ssize(output.whole) == output.unit_bytes()) output.whole.clear();
      output.whole += piece.data();
    }
  }

  void publish() override {
    SafetensorsWriter writer(path_, entries());
    for (int entry = 0; entry < std::ssize(outputs_); ++entry) {
      const Output& output = outputs_[entry];
      if (has_rows(output.type.shape) && output.bytes % output.unit_bytes() == 0) {
        merge(output.chains, TensorStream(writer, entry));
      } else if (std::ssize(output.whole) == output.unit_bytes()) {
        writer.write(entry, 0, std::as_bytes(std::span(output.whole)));
      } else {
        throw RunError(about_file(
            path_, fmt::format("not written, as not all of {} came.", quote(output.name))));
      }
    }
    writer.publish();
    spool_.close();
  }

 private:
  struct Cursor {
    Record record;
    int replica = 0;
    int64_t offset = 0;

    bool operator>(const Cursor& other) const {
      return std::pair(record.step, replica) > std::pair(other.record.step, other.replica);
    }
  };

  std::vector<SafetensorsWriter::Entry> entries() const {
    std::vector<SafetensorsWriter::Entry> entries;
    for (const Output& output : outputs_) {
      const int64_t rows = output.bytes == 0 ? 0 : output.bytes / output.unit_bytes();
      entries.push_back({output.name, {output.type.dtype, with_rows(output.type.shape, rows)}});
    }
    return entries;
  }

  void spool(Chain& chain, int64_t step, const std::string& data) {
    if (!spool_.is_open()) spool_ = scratch_file_for(path_);
    const int64_t offset = spool_bytes_;
    const Record record{kNowhere, step, std::ssize(data)};
    spool_.write(offset, std::as_bytes(std::span(&record, 1)));
    spool_.write(offset + kRecordBytes, std::as_bytes(std::span(data)));
    spool_bytes_ += kRecordBytes + record.bytes;
    if (chain.last == kNowhere) {
      chain.first = offset;
    } else {
      static_assert(offsetof(Record, next) == 0);
      spool_.write(chain.last, std::as_bytes(std::span(&offset, 1)));
    }
    chain.last = offset;
  }

  void merge(const std::vector<Chain>& chains, TensorStream stream) const {
    std::priority_queue<Cursor, std::vector<Cursor>, std::greater<>> heads;
    const auto push = [&](int replica, int64_t offset) {
      if (offset == kNowhere) return;
      Cursor cursor{.replica = replica, .offset = offset};
      spool_.read(offset, std::as_writable_bytes(std::span(&cursor.record, 1)));
      heads.push(cursor);
    };
    for (int replica = 0; replica < std::ssize(chains); ++replica) {
      push(replica, chains[replica].first);
    }
    while (!heads.empty()) {
      const Cursor head = heads.top();
      heads.pop();
      stream.copy(spool_, {head.offset + kRecordBytes, head.record.bytes});
      push(head.replica, head.record.next);
    }
    stream.flush();
  }

  static constexpr int64_t kRecordBytes = sizeof(Record);

  std::string path_;
  std::vector<Output> outputs_;
  File spool_;
  int64_t spool_bytes_ = 0;
};

bool runs_own_ops(const plan::Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const plan::Node& node) {
    return std::ranges::count(node.instructions(), plan::Instruction::OPERATOR,
                              &plan::Instruction::kind) > 0;
  });
}

// Only amplifiers and users' operators can drop some.
bool keeps_all_rows(const PreparedJob& prepared) {
  return prepared.data && std::ranges::none_of(prepared.plan.graphs(), runs_own_ops) &&
         std::ranges::count(prepared.program.task(), Task::AMPLIFIER, &Task::type) == 0;
}

}  // namespace

std::unique_ptr<ResultFile> make_outputs_file(const plan::Plan& plan, std::string path) {
  return std::make_unique<OutputsFile>(plan, std::move(path));
}

void check_room_for_outputs(const std::string& path, const PreparedJob& prepared) {
  const plan::Plan& plan = prepared.plan;
  if (!keeps_all_rows(prepared)) return;
  const int64_t rows = std::min(prepared.data->rows(), *prepared.steps * plan.batch_size());
  int64_t bytes = 0;
  for (const plan::Fetch& fetch : plan.fetches()) {
    bytes += with_rows(shape_from(fetch.shape()), rows).elements() *
             static_cast<int64_t>(size_of(dtype_of(fetch.dtype())));
  }
  check_room(path, 2 * bytes, "the outputs, and a copy while they are put in order", "fetch less");
}

}  // namespace sortie
