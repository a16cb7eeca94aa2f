#include "carrier/session/results.h"

#include <algorithm>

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

}  // namespace sortie
