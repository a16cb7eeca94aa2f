#include "carrier/bus/network_library.h"

#include <utility>
#include <vector>

#include "carrier/bus/peer_socket.h"

namespace sortie {
namespace {

class NetworkLibrary final : public RingLibrary {
 public:
  NetworkLibrary(RingContext context, std::string secret)
      : context_(std::move(context)), secret_(std::move(secret)) {}

  std::unique_ptr<Ring> connect(const RingSpec& spec) override {
    std::vector<PeerSocket> peers;
    for (int member = 0; member < std::ssize(spec.members); ++member) {
      if (member != spec.index) peers.emplace_back(spec, member, context_, secret_);
    }
    return spec.link ? make_socket_link(spec, context_.doorbell, std::move(peers.front()))
                     : make_socket_group(spec, context_.doorbell, std::move(peers));
  }

 private:
  RingContext context_;
  std::string secret_;
};

}  // namespace

std::unique_ptr<RingLibrary> make_network_library(const RingContext& context, std::string secret) {
  return std::make_unique<NetworkLibrary>(context, std::move(secret));
}

}  // namespace sortie
