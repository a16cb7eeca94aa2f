#include "carrier/results.h"

#include <algorithm>

#include "proto/views.h"
#include "sortie/messages.pb.h"

namespace sortie {
namespace {

constexpr int64_t kPieceBytes = 256 << 10;  // each is copied a few times on its way

}  // namespace

void send_rows(Control& control, int fetch, int replica, int64_t step, const Tensor& tensor) {
  wire::Result result;
  result.mutable_rows()->set_fetch(fetch);
  result.mutable_rows()->set_replica(replica);
  result.mutable_rows()->set_step(step);
  const std::span bytes = tensor.values<char>();
  for (size_t first = 0; first < bytes.size(); first += kPieceBytes) {
    result.set_data(&bytes[first], std::min<size_t>(kPieceBytes, bytes.size() - first));
    control.send_result(result.SerializeAsString());
  }
}

void send_weights(Control& control, const RankState& rank) {
  if (replica_of(rank.plan, rank.at) != 0) return;
  wire::Result result;
  const auto send = [&](const Parameters::Held& held, int64_t first, std::span<const float> piece) {
    result.mutable_weights()->set_param(held.param);
    result.mutable_weights()->set_mp(rank.at.mp);
    result.mutable_weights()->set_first_element(first);
    result.set_data(piece.data(), piece.size_bytes());
    control.send_result(result.SerializeAsString());
  };
  rank.parameters.read(kPieceBytes / sizeof(float), send);
}

}  // namespace sortie
