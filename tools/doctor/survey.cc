#include "tools/doctor/survey.h"

#include <fmt/core.h>
#include <google/protobuf/stubs/common.h>
#include <hwy/highway.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <openssl/crypto.h>
#include <unistd.h>

#include <array>
#include <caf/config.hpp>
#include <cerrno>
#include <fstream>
#include <map>
#include <system_error>

#include "base/text.h"
#include "carrier/host/cores.h"
#include "runtime/cpu/blas.h"
#include "runtime/cpu/cpu_device.h"

namespace sortie::doctor {
namespace {

// From a version in which each part has `base` values.
std::string dotted(int version, int base) {
  return fmt::format("{}.{}.{}", version / base / base, version / base % base, version % base);
}

// A missing OpenBLAS must not hide the rest.
template <typename Describe>
std::string or_cause(const Describe& describe) {
  try {
    return describe();
  } catch (const RunError& error) {
    return error.what();
  }
}

std::vector<std::string> versions() {
  std::vector<std::string> lines{
      fmt::format("Sortie: {}", SORTIE_VERSION),
      "CAF: " + dotted(CAF_VERSION, 100),
      fmt::format("Highway: {}.{}.{}", HWY_MAJOR, HWY_MINOR, HWY_PATCH),
      "OpenBLAS: " + or_cause([] { return cpu::Blas::get().version(); }),
      fmt::format("OpenSSL: {}", OpenSSL_version(OPENSSL_VERSION_STRING)),
      "protobuf: " + dotted(GOOGLE_PROTOBUF_VERSION, 1000),
      "fmt: " + dotted(FMT_VERSION, 100),
  };
  for (std::string& line : gpu_library_versions()) lines.push_back(std::move(line));
  return lines;
}

std::string cpu_model() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "unknown";
}

std::vector<std::string> processor() {
  return {
      "Model: " + printable(cpu_model()),
      fmt::format("Cores: {} of {} usable", usable_cores(), sysconf(_SC_NPROCESSORS_ONLN)),
      "Memory: " + format_bytes(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)),
      "Kernels: " + or_cause([] { return make_cpu_device(1)->description(); }),
  };
}

std::vector<std::string> graphics_cards(const GpuSurvey& survey) {
  if (survey.gpus.empty()) return {"None: " + survey.why_none};
  std::vector<std::string> lines;
  lines.reserve(survey.gpus.size());
  for (const Gpu& gpu : survey.gpus) {
    lines.push_back(fmt::format("GPU {}: {}, sm_{}, {}", gpu.index, printable(gpu.name),
                                gpu.capability, format_bytes(gpu.bytes)));
  }
  return lines;
}

// Empty for anything but IPv4 and IPv6.
std::string numeric_address(const sockaddr* address) {
  if (address == nullptr) return {};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> text{};
  if (getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    return {};
  }
  return text.data();
}

std::vector<std::string> interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {"Unknown: " + std::generic_category().message(errno)};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::map<std::string, std::vector<std::string>> facts;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    std::vector<std::string>& known = facts[entry->ifa_name];
    if (known.empty()) known.emplace_back((entry->ifa_flags & IFF_UP) != 0 ? "up" : "down");
    const std::string address = numeric_address(entry->ifa_addr);
    if (!address.empty()) known.push_back(address);
  }
  std::vector<std::string> lines;
  lines.reserve(facts.size());
  for (const auto& [name, known] : facts) lines.push_back(printable(name + ": " + join(known)));
  return lines;
}

}  // namespace

std::vector<Section> survey_host(const GpuSurvey& gpus) {
  return {{"Versions", versions()},
          {"CPU", processor()},
          {"GPUs", graphics_cards(gpus)},
          {"Network interfaces", interfaces()}};
}

}  // namespace sortie::doctor
