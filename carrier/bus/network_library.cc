#include "carrier/bus/network_library.h"

#include <utility>

#include "carrier/bus/socket_link.h"

namespace sortie {
namespace {

class NetworkLibrary final : public RingLibrary {
 public:
  NetworkLibrary(RingContext context, std::string secret)
      : context_(std::move(context)), secret_(std::move(secret)) {}

  std::unique_ptr<Ring> connect(const RingSpec& spec) override {
    if (spec.link) return connect_socket_link(spec, context_, secret_);
    if (!gloo_) gloo_ = make_gloo_library(context_);
    return gloo_->connect(spec);
  }

 private:
  RingContext context_;
  std::string secret_;
  std::unique_ptr<RingLibrary> gloo_;
};

}  // namespace

std::unique_ptr<RingLibrary> make_network_library(const RingContext& context, std::string secret) {
  return std::make_unique<NetworkLibrary>(context, std::move(secret));
}

}  // namespace sortie
