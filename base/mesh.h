#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace sortie {

enum class Axis { kDp, kPp, kSharding, kMp };
inline constexpr std::array kAxes{Axis::kDp, Axis::kPp, Axis::kSharding, Axis::kMp};

std::string_view name_of(Axis axis);

struct Coordinates {
  int dp = 0;
  int pp = 0;
  int sharding = 0;
  int mp = 0;

  int& operator[](Axis axis);
  int operator[](Axis axis) const;
  bool operator==(const Coordinates&) const = default;
};

std::string to_string(const Coordinates& at);  // (dp=1, pp=0, sharding=0, mp=1)

// Converts between ranks and coordinates. The last axis of the order varies fastest.
class RankMesh {
 public:
  explicit RankMesh(const Coordinates& degrees, const std::array<Axis, 4>& order = kAxes);

  const Coordinates& degrees() const { return degrees_; }
  int size() const { return size_; }

  int rank_of(const Coordinates& at) const;
  Coordinates coordinates_of(int rank) const;

  // The rank that differs from `rank` only in having `coordinate` on `axis`.
  int moved(int rank, Axis axis, int coordinate) const;

  // The ranks that differ from `rank` only along `axis`, by coordinate.
  std::vector<int> group(int rank, Axis axis) const;

 private:
  Coordinates degrees_;
  Coordinates strides_;
  int size_ = 1;
};

}  // namespace sortie
