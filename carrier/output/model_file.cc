#include <fmt/core.h>

#include <algorithm>
#include <optional>

#include "base/text.h"
#include "carrier/output/result_file.h"
#include "proto/views.h"
#include "runtime/io/safetensors.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr int64_t kWidth = sizeof(float);

// The first index that no range covers.
int64_t first_gap(std::vector<Range> ranges) {
  std::ranges::sort(ranges, {}, &Range::begin);
  int64_t end = 0;
  for (const Range& range : ranges) {
    if (range.begin <= end) end = std::max(end, range.end());
  }
  return end;
}

class ModelFile final : public ResultFile {
 public:
  ModelFile(const plan::Plan& plan, std::string path) : plan_(plan), path_(std::move(path)) {
    for (const plan::Param& param : plan.params()) {
      entries_.push_back({param.name(), {DType::kF32, shape_from(param.shape())}});
      received_.emplace_back(param.has_split() ? plan.mesh().mp() : 1);
    }
    SafetensorsWriter::check_names(entries_);
  }

  void take(const wire::Result& piece) override {
    const int param = piece.weights().param();
    const int mp = piece.weights().mp();
    if (!piece.has_weights() || param < 0 || param >= plan_.params_size() || mp < 0 ||
        mp >= std::ssize(received_[param])) {
      throw RunError(about_file(path_, "a rank sent a piece that belongs to no parameter."));
    }
    const Shard shard = shard_of(plan_.params(param), plan_.mesh().mp(), mp);
    const std::span bytes = std::as_bytes(std::span(piece.data()));
    const Range part{piece.weights().first_element(), std::ssize(bytes) / kWidth};
    if (bytes.size() % kWidth != 0 || part.begin < 0 ||
        part.begin > shard.local().elements() - part.size) {
      throw RunError(about_file(path_, fmt::format("a rank sent a piece that does not fit "
                                                   "parameter {}.",
                                                   quote(entries_[param].name))));
    }
    for (int64_t done = 0; done < part.size;) {
      const Range run = shard.locate(part.begin + done, part.size - done);
      writer().write(param, run.begin * kWidth, bytes.subspan(done * kWidth, run.size * kWidth));
      done += run.size;
    }
    received_[param][mp].push_back(part);
  }

  void publish() override {
    for (int param = 0; param < plan_.params_size(); ++param) {
      for (int mp = 0; mp < std::ssize(received_[param]); ++mp) {
        const int64_t gap = first_gap(received_[param][mp]);
        if (gap >= shard_of(plan_.params(param), plan_.mesh().mp(), mp).local().elements())
          continue;
        throw RunError(about_file(path_, fmt::format("not written, as element {} of parameter {} "
                                                     "never came from mp rank {}.",
                                                     gap, quote(entries_[param].name), mp)));
      }
    }
    writer().publish();
  }

 private:
  // Made at the first piece, so that a run that is killed while it trains leaves no partial file.
  SafetensorsWriter& writer() { return writer_ ? *writer_ : writer_.emplace(path_, entries_); }

  const plan::Plan& plan_;
  std::string path_;
  std::vector<SafetensorsWriter::Entry> entries_;
  std::vector<std::vector<std::vector<Range>>> received_;  // by parameter, then mp rank
  std::optional<SafetensorsWriter> writer_;
};

}  // namespace

std::unique_ptr<ResultFile> make_model_file(const plan::Plan& plan, std::string path) {
  return std::make_unique<ModelFile>(plan, std::move(path));
}

}  // namespace sortie
