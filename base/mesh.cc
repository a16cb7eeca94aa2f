#include "base/mesh.h"

#include <fmt/core.h>

namespace sortie {
namespace {

constexpr std::array kMembers{&Coordinates::dp, &Coordinates::pp, &Coordinates::sharding,
                              &Coordinates::mp};

}  // namespace

std::string_view name_of(Axis axis) {
  constexpr std::array kNames{"dp", "pp", "sharding", "mp"};
  return kNames[static_cast<size_t>(axis)];
}

int& Coordinates::operator[](Axis axis) {
  return this->*kMembers[static_cast<size_t>(axis)];
}

int Coordinates::operator[](Axis axis) const {
  return this->*kMembers[static_cast<size_t>(axis)];
}

std::string to_string(const Coordinates& at) {
  return fmt::format("(dp={}, pp={}, sharding={}, mp={})", at.dp, at.pp, at.sharding, at.mp);
}

RankMesh::RankMesh(const Coordinates& degrees, const std::array<Axis, 4>& order)
    : degrees_(degrees) {
  for (size_t i = order.size(); i-- > 0;) {
    strides_[order[i]] = size_;
    size_ *= degrees[order[i]];
  }
}

int RankMesh::rank_of(const Coordinates& at) const {
  int rank = 0;
  for (const Axis axis : kAxes) rank += at[axis] * strides_[axis];
  return rank;
}

Coordinates RankMesh::coordinates_of(int rank) const {
  Coordinates at;
  for (const Axis axis : kAxes) at[axis] = rank / strides_[axis] % degrees_[axis];
  return at;
}

int RankMesh::moved(int rank, Axis axis, int coordinate) const {
  Coordinates at = coordinates_of(rank);
  at[axis] = coordinate;
  return rank_of(at);
}

std::vector<int> RankMesh::group(int rank, Axis axis) const {
  std::vector<int> ranks(degrees_[axis]);
  for (int i = 0; i < degrees_[axis]; ++i) ranks[i] = moved(rank, axis, i);
  return ranks;
}

}  // namespace sortie
