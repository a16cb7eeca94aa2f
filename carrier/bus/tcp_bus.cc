// Messages through CAF's middleman. A port that CAF publishes lets anyone reach any actor, so the
// bus opens and greets its own sockets, and only then hands them to CAF's BASP broker. Of each pair
// of peers, the higher rank calls the lower.

#include <fmt/core.h>

#include <caf/actor_system.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/io/scribe.hpp>
#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "carrier/bus/message_bus.h"
#include "carrier/bus/peer_socket.h"
#include "carrier/control/greeting.h"
#include "interceptors/behavior_actor.h"
#include "sortie/errors.h"
#include "sortie/messages.pb.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;

// BASP files a published actor under a port number. Nothing listens on it.
constexpr uint16_t kNominalPort = 1;

using ParcelAtom = caf::atom_constant<caf::atom("parcel")>;

std::string address_key(int rank) {
  return fmt::format("bus/tcp/{}", rank);
}

std::string encode(const Message& message) {
  wire::InterceptorMessages batch;
  wire::InterceptorMessage& encoded = *batch.add_messages();
  encoded.set_kind(static_cast<wire::InterceptorMessage::Kind>(message.kind));
  encoded.set_graph(message.graph);
  encoded.set_edge(message.edge);
  encoded.set_micro_batch(message.micro_batch);
  encoded.set_step(message.step);
  encoded.set_rows(message.rows);
  encoded.set_layout(message.layout);
  return batch.SerializeAsString();
}

Message decode(const wire::InterceptorMessage& encoded) {
  return {.kind = static_cast<Message::Kind>(encoded.kind()),
          .graph = encoded.graph(),
          .edge = encoded.edge(),
          .micro_batch = encoded.micro_batch(),
          .step = encoded.step(),
          .rows = encoded.rows(),
          .layout = encoded.layout()};
}

// The actor that the peers write to. It only collects their mail, so that what the receiver throws
// does not pass through CAF.
class Gateway {
 public:
  struct Mail {
    std::string payload;
    bool is_parcel = false;  // else it has messages
  };

  Gateway(caf::actor_system& system, Doorbell& doorbell) : inbox_(std::make_shared<Inbox>()) {
    const auto collect = [weak_inbox = std::weak_ptr(inbox_), &doorbell](Mail mail) {
      const std::shared_ptr<Inbox> inbox = weak_inbox.lock();
      if (!inbox) return;  // the bus is gone
      inbox->push_back(std::move(mail));
      doorbell.ring();
    };
    actor_ = system.spawn<BehaviorActor, caf::hidden + caf::lazy_init>(caf::behavior(
        [collect](std::string& payload) {
          collect({std::move(payload), false});
        },
        [collect](ParcelAtom, std::string& payload) {
          collect({std::move(payload), true});
        }));
  }
  Gateway(const Gateway&) = delete;
  Gateway& operator=(const Gateway&) = delete;
  ~Gateway() { caf::anon_send_exit(actor_, caf::exit_reason::user_shutdown); }

  const caf::actor& actor() const { return actor_; }

  std::optional<Mail> take() {
    if (inbox_->empty()) return std::nullopt;
    Mail mail = std::move(inbox_->front());
    inbox_->pop_front();
    return mail;
  }

 private:
  using Inbox = std::deque<Mail>;
  std::shared_ptr<Inbox> inbox_;
  caf::actor actor_;
};

// A hold on sockets that belong to the middleman. At shutdown it would wait for the other end of
// each to close, which a frozen peer never does; so they are cut from here first.
class Connections {
 public:
  Connections() = default;
  Connections(const Connections&) = delete;
  Connections& operator=(const Connections&) = delete;
  ~Connections() {
    for (const Socket& socket : sockets_) socket.shut_down();
  }

  void hold(const Socket& socket) { sockets_.push_back(socket.duplicate()); }

 private:
  std::vector<Socket> sockets_;
};

// Connects one rank to its peers. A blocking actor trades the gateways' handles, so the host does
// not have to run meanwhile.
class Connector {
 public:
  Connector(const BusOptions& options, caf::actor_system& system, caf::actor gateway,
            Connections& connections, std::string token)
      : options_(options),
        middleman_(system.middleman()),
        broker_(middleman_.named_broker<caf::io::basp_broker>(caf::atom("BASP"))),
        self_(system, true),
        gateway_(std::move(gateway)),
        connections_(connections),
        token_(std::move(token)) {}

  // The peers' gateways, by rank.
  std::map<int, caf::actor> connect(const std::string& address) {
    const auto is_higher = [&](int peer) { return peer > options_.rank; };
    Socket listener;
    if (std::ranges::any_of(options_.peers, is_higher)) listener = Socket::listen({address, 0});
    options_.store.set(address_key(options_.rank),
                       listener ? listener.local_endpoint().text() : "");
    // Peers may be slow to get here, and the store has its own deadline for that.
    for (const int peer : options_.peers) options_.store.get(address_key(peer));
    for (const int peer : options_.peers) {
      if (!is_higher(peer)) call(peer);
    }
    if (listener) answer_calls(Gate(std::move(listener), secret_of(options_.rank)));
    return std::move(gateways_);
  }

 private:
  // Jobs on loopback may have no secret, and one's rank must not end up on another's bus.
  std::string secret_of(int listener) const { return token_ + address_key(listener); }

  void call(int peer) {
    const Endpoint endpoint = Endpoint::parse(options_.store.get(address_key(peer)));
    try {
      Socket socket = call_gate(endpoint, secret_of(peer), deadline_after(kConnectTimeout));
      gateways_[peer] = trade_gateways(open_basp(std::move(socket)));
    } catch (const std::runtime_error& error) {
      throw RunError(
          fmt::format("cannot connect to rank {} at {}: {}", peer, endpoint.text(), error.what()));
    }
  }

  // Returns the actor that the other end has published.
  caf::actor open_basp(Socket socket) {
    caf::actor published;
    self_
        ->request(broker_, kConnectTimeout, caf::connect_atom_v, hand_over(std::move(socket)),
                  kNominalPort)
        .receive(
            [&](const caf::node_id&, const caf::strong_actor_ptr& actor,
                const std::set<std::string>&) { published = caf::actor_cast<caf::actor>(actor); },
            [&](const caf::error& error) { give_up(error); });
    if (!published) throw RunError("it has published no actor");
    return published;
  }

  caf::actor trade_gateways(const caf::actor& connector) {
    caf::actor theirs;
    self_->request(connector, kConnectTimeout, int32_t{options_.rank}, gateway_)
        .receive([&](const caf::actor& gateway) { theirs = gateway; },
                 [&](const caf::error& error) { give_up(error); });
    return theirs;
  }

  void answer_calls(Gate gate) {
    const Deadline deadline = deadline_after(kConnectTimeout);
    Poller poller;
    int unnamed = 0;  // callers that are through the gate, but have not said who they are
    while (const std::optional<int> missing = first_missing()) {
      if (std::chrono::steady_clock::now() > deadline) {
        throw RunError(fmt::format("rank {} did not connect to rank {} within {} s", *missing,
                                   options_.rank, kConnectTimeout.count()));
      }
      options_.store.get(address_key(options_.rank));  // throws once a rank has failed
      gate.watch(poller);
      poller.wait(unnamed > 0 ? 0ms : kSlice);
      for (Socket& socket : gate.admit(poller)) {
        caf::anon_send(broker_, caf::publish_atom_v, hand_over(std::move(socket)), kNominalPort,
                       caf::actor_cast<caf::strong_actor_ptr>(self_), std::set<std::string>());
        ++unnamed;
      }
      if (unnamed > 0 && answer_trade()) --unnamed;
    }
  }

  bool answer_trade() {
    bool answered = false;
    self_->receive(
        [&](int32_t peer, const caf::actor& gateway) {
          gateways_[peer] = gateway;
          answered = true;
          return gateway_;
        },
        caf::after(kSlice) >> [] {});
    return answered;
  }

  std::optional<int> first_missing() const {
    for (const int peer : options_.peers) {
      if (!gateways_.contains(peer)) return peer;
    }
    return std::nullopt;
  }

  caf::io::scribe_ptr hand_over(Socket socket) {
    connections_.hold(socket);
    return middleman_.backend().new_scribe(socket.release());
  }

  [[noreturn]] void give_up(const caf::error& error) const {
    throw RunError(middleman_.system().render(error));
  }

  const BusOptions& options_;
  caf::io::middleman& middleman_;
  caf::actor broker_;
  caf::scoped_actor self_;
  caf::actor gateway_;
  Connections& connections_;
  std::string token_;
  std::map<int, caf::actor> gateways_;
};

class TcpBus final : public MessageBus {
 public:
  TcpBus(const BusOptions& options, caf::actor_system& system, const std::string& address,
         const std::string& token)
      : receiver_(options.receiver),
        parcel_receiver_(options.parcels.receiver),
        gateway_(system, options.doorbell),
        peers_(Connector(options, system, gateway_.actor(), connections_, token).connect(address)) {
  }

  void send(int rank, const Message& message) override {
    caf::anon_send(peers_.at(rank), encode(message));
  }

  void send(int rank, Parcel parcel) override {
    const std::span bytes = parcel.bytes();
    caf::anon_send(peers_.at(rank), ParcelAtom::value,
                   std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  }

  // The middleman has a thread of its own.
  bool flushed() const override { return true; }

  bool poll() override {
    bool moved = false;
    while (std::optional<Gateway::Mail> mail = gateway_.take()) {
      moved = true;
      if (mail->is_parcel) {
        parcel_receiver_(Parcel(std::move(mail->payload)));
        continue;
      }
      wire::InterceptorMessages batch;
      if (!batch.ParseFromString(mail->payload)) throw RunError("a peer sent a damaged message");
      for (const wire::InterceptorMessage& encoded : batch.messages()) receiver_(decode(encoded));
    }
    return moved;
  }

 private:
  std::function<void(const Message&)> receiver_;
  std::function<void(Parcel)> parcel_receiver_;
  Gateway gateway_;
  Connections connections_;
  std::map<int, caf::actor> peers_;
};

}  // namespace

std::unique_ptr<MessageBus> connect_tcp_bus(const BusOptions& options, ActorHost& host,
                                            const std::string& address, const std::string& token) {
  const SpawnScope scope;
  return std::make_unique<TcpBus>(options, host.system(), address, token);
}

}  // namespace sortie
