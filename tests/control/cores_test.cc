#include "carrier/host/cores.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <vector>

#include "base/temporary_folder.h"
#include "sortie/cores.pb.h"

namespace sortie {
namespace {

// The files of one machine, which many processes see.
class Cores : public testing::Test {
 protected:
  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root_.path(name)).parent_path());
    root_.write(name, text);
  }

  wire::Cores process(const std::string& groups, int first_core = 0, int cores = 64) const {
    write("proc/self/cgroup", groups);
    wire::Cores survey = survey_cores(root_.path());
    survey.clear_cores();
    for (int i = 0; i < cores; ++i) (*survey.mutable_cores())[std::to_string(first_core + i)] = 1;
    return survey;
  }

 private:
  TemporaryFolder root_;
};

TEST_F(Cores, RanksShareOnlyTheCoresThatTheyHaveInCommon) {
  EXPECT_EQ(cores_for_each(std::vector(1, process("", 0, 6))), 6);
  EXPECT_EQ(cores_for_each(std::vector(4, process("", 0, 9))), 2);
  EXPECT_EQ(cores_for_each(std::vector(6, process("", 0, 6))), 1);
  EXPECT_EQ(cores_for_each(std::vector(3, process("", 0, 2))), 0);
  EXPECT_EQ(cores_for_each(std::vector{process("", 0, 4), process("", 4, 4)}), 4);
  EXPECT_EQ(cores_for_each(std::vector{process("", 0, 8), process("", 0, 8), process("", 8, 8)}),
            4);
}

TEST_F(Cores, EachQuotaAboveARankIsSharedByTheRanksBelowIt) {
  write("sys/fs/cgroup/job/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/job/a/cpu.max", "850000 100000\n");
  write("sys/fs/cgroup/job/b/cpu.max", "450000 50000\n");
  const auto both = [&] {
    return std::vector{process("0::/job/a/task\n"), process("0::/job/b\n")};
  };
  EXPECT_EQ(cores_for_each(both()), 8);
  write("sys/fs/cgroup/job/cpu.max", "600000 100000\n");
  EXPECT_EQ(cores_for_each(both()), 3);
}

TEST_F(Cores, AContainerFindsAQuotaOfVersionOneAtTheTopOfItsMount) {
  const std::string groups = "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n";
  write("sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000\n");
  write("sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cores_for_each(std::vector(2, process(groups))), 32);
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000\n");
  EXPECT_EQ(cores_for_each(std::vector(2, process(groups))), 2);
}

}  // namespace
}  // namespace sortie
