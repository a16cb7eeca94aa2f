#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "carrier/output/model_folder.h"
#include "carrier/output/result_file.h"
#include "proto/views.h"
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

std::vector<ModelFolder::Parameter> parameters_of(const plan::Plan& plan) {
  std::vector<ModelFolder::Parameter> parameters;
  for (const plan::Param& param : plan.params()) {
    parameters.push_back({param.name(), shape_from(param.shape())});
  }
  return parameters;
}

class ModelFile final : public ResultFile {
 public:
  ModelFile(const plan::Plan& plan, const Job& job, std::string folder)
      : plan_(plan), folder_(std::move(folder), job, parameters_of(plan)) {
    for (const plan::Param& param : plan.params()) {
      received_.emplace_back(param.has_split() ? plan.mesh().mp() : 1);
    }
  }

  void take(const wire::Result& piece) override {
    const int param = piece.weights().param();
    const int mp = piece.weights().mp();
    if (!piece.has_weights() || param < 0 || param >= plan_.params_size() || mp < 0 ||
        mp >= std::ssize(received_[param])) {
      throw RunError(about_file(path(), "a rank sent a piece that belongs to no parameter."));
    }
    const Shard shard = shard_of(plan_.params(param), plan_.mesh().mp(), mp);
    const std::span bytes = std::as_bytes(std::span(piece.data()));
    const Range part{piece.weights().first_element(), std::ssize(bytes) / kWidth};
    if (bytes.size() % kWidth != 0 || part.begin < 0 ||
        part.begin > shard.local().elements() - part.size) {
      throw RunError(about_file(path(), fmt::format("a rank sent a piece that does not fit "
                                                    "parameter {}.",
                                                    quote(plan_.params(param).name()))));
    }
    for (int64_t done = 0; done < part.size;) {
      const Range run = shard.locate(part.begin + done, part.size - done);
      folder_.write(param, run.begin, bytes.subspan(done * kWidth, run.size * kWidth));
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
        throw RunError(about_file(path(), fmt::format("not written, as element {} of parameter {} "
                                                      "never came from mp rank {}.",
                                                      gap, quote(plan_.params(param).name()), mp)));
      }
    }
    warnings_ = folder_.publish();
  }

  std::vector<std::string> warnings() const override { return warnings_; }

 private:
  std::string path() const { return folder_.weights_path(); }

  const plan::Plan& plan_;
  ModelFolder folder_;
  std::vector<std::vector<std::vector<Range>>> received_;  // by parameter, then mp rank
  std::vector<std::string> warnings_;
};

}  // namespace

std::unique_ptr<ResultFile> make_model_file(const plan::Plan& plan, const Job& job,
                                            std::string folder) {
  return std::make_unique<ModelFile>(plan, job, std::move(folder));
}

}  // namespace sortie
