#include "runtime/io/safetensors.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include "base/random.h"
#include "base/temporary_folder.h"
#include "sortie/errors.h"
#include "tests/io/files.h"
#include "tests/support/checks.h"

namespace sortie {
namespace {

using namespace std::string_literals;
using Names = std::vector<std::string>;

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + offsets + "]}";
}

std::string file_of(const std::string& members, size_t data_bytes) {
  return framed('{' + members + '}', std::string(data_bytes, '\1'));
}

HostTensors assorted() {
  return {{"flags", HostTensor::of<uint8_t>(DType::kBool, {3}, {1, 0, 1})},
          {"ids", HostTensor::of<int64_t>(DType::kI64, {2}, {INT64_MAX, -7})},
          {"none", counting_floats({0, 4})},
          {"scalar", counting_floats({}, 5)},
          {"wé\"ird\\\nname", counting_floats({3, 1})}};
}

class Safetensors : public testing::Test {
 protected:
  TemporaryFolder folder_;
  std::string path_ = folder_.path("t.safetensors");
};

TEST_F(Safetensors, WhatIsWrittenReadsBackAlignedAndMarkedForTransformers) {
  write_safetensors(path_, assorted());
  EXPECT_EQ(read_safetensors(path_), assorted());
  const SafetensorsReader reader(path_);
  EXPECT_EQ(reader.metadata().at("format"), "pt");
  for (const StoredTensor& tensor : reader.tensors()) {
    EXPECT_EQ(tensor.offset % size_of(tensor.type()->dtype), 0U) << tensor.name;
  }
}

TEST_F(Safetensors, ReadsUnalignedDataListedInAnyOrder) {
  const std::string header = '{' + entry("a", "F32", "2", "1,9") + ",\n " +
                             entry("b", "U8", "1", "0,1") + R"(,"__metadata__":null} )";
  folder_.write("t.safetensors", framed(header, "\7" + raw<float>({1.5, -2})));
  const HostTensors tensors = read_safetensors(path_);
  EXPECT_EQ(tensors.at("a").values<float>(), (std::vector<float>{1.5, -2}));
  EXPECT_EQ(tensors.at("b").values<uint8_t>(), std::vector<uint8_t>{7});
}

TEST_F(Safetensors, TensorsOfOtherTypesAreNoObstacle) {
  folder_.write(
      "t.safetensors",
      file_of(entry("a", "F8_E4M3", "3", "0,3") + ',' + entry("b", "F4", "4", "3,5") + ',' +
                  entry("c", "NEW", "9", "5,6") + ',' +
                  entry("d", "U8", "1,1,1,1,1,1,1,1,1", "6,7") + ',' + entry("e", "U8", "", "7,8"),
              8));
  EXPECT_EQ(SafetensorsReader(path_).names(), (Names{"a", "b", "c", "d", "e"}));
  EXPECT_EQ(read_safetensors(path_),
            (HostTensors{{"e", HostTensor::of<uint8_t>(DType::kU8, {}, {1})}}));
}

TEST_F(Safetensors, EachBrokenRuleIsNamedWithTheFile) {
  const std::string a = entry("a", "F32", "1", "0,4");
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "empty"},
      {"abc", "only 3 bytes"},
      {kLfsPointer, "Git LFS pointer"},
      {"\x80\x02}q\x01(Xabcdefgh", "pickle"},
      {"PK\x03\x04 and an archive", "pickled PyTorch"},
      {"<!DOCTYPE html>", "web page"},
      {framed(" {}"), "no JSON header"},
      {raw<uint64_t>({100'000'001}) + "{}", "limit is 100000000"},
      {raw<uint64_t>({UINT64_MAX}) + "{}", "limit is 100000000"},
      {raw<uint64_t>({50}) + "{}", "cut off"},
      {framed("{\"a\":"), "not valid JSON"},
      {framed("{} {}"), "not valid JSON"},
      {framed("{}\0x"s), "zero byte"},
      {framed("{\"a\":" + std::string(100'000, '[')), "nests too deeply"},
      {file_of(entry("\xff", "F32", "1", "0,4"), 4), "UTF-8"},
      {file_of(a + ',' + a, 4), "\"a\" appears twice"},
      {file_of(R"("a":{"dtype":"F32","dtype":"I32"})", 4), "\"dtype\" appears twice"},
      {file_of(R"("__metadata__":{"n":1})", 0), "must be a string"},
      {file_of(R"("__metadata__":[])", 0), "strings to strings"},
      {file_of(R"("a":3)", 0), "needs \"dtype\""},
      {file_of(R"("a":{"dtype":"F32","data_offsets":[0,4]})", 4), "needs \"shape\""},
      {file_of(entry("a", "F32", "-1", "0,4"), 4), "needs \"shape\""},
      {file_of(entry("a", "F32", "1.0", "0,4"), 4), "needs \"shape\""},
      {file_of(entry("a", "F32", "1", "0,18446744073709551615"), 4), "needs \"data_offsets\""},
      {file_of(entry("a", "F32", "1", "4,0"), 4), "[begin, end]"},
      {file_of(entry("a", "F32", "1", "0,4,8"), 4), "[begin, end]"},
      {file_of(entry("a", "F32", "2", "0,4"), 4), "takes 8 bytes"},
      {file_of(entry("a", "F4", "3", "0,1"), 1), "whole bytes"},
      {file_of(entry("a", "F32", "4294967296,4294967296", "0,0"), 0), "too large"},
      {file_of(entry("a", "F32", "0,4294967296,4294967296", "0,0"), 0), "too large"},
      {file_of(entry("a", "NEW", "1", "0,9223372036854775807"), 4), "cut off"},
      {file_of(a + ',' + entry("b", "F32", "1", "2,6"), 6), R"("a" and "b" overlap)"},
      {file_of(a + ',' + entry("b", "F32", "1", "6,10"), 10), "gap of 2 bytes"},
      {file_of(a, 3), "cut off"},
      {file_of(a, 5), "1 byte after its last tensor"},
  };
  for (const auto& [contents, cause] : cases) {
    folder_.write("t.safetensors", contents);
    const std::string& expected = cause;
    EXPECT_TRUE(throws_with<InputError>([&] { read_safetensors(path_); }, {path_, expected}));
  }
}

TEST_F(Safetensors, AHeaderLengthThatLooksLikeAPickleIsFine) {
  folder_.write("t.safetensors", framed("{}" + std::string(0x0280 - 2, ' ')));
  EXPECT_TRUE(read_safetensors(path_).empty());
}

TEST_F(Safetensors, WhatIsNoFileIsNamedForWhatItIs) {
  write_safetensors(path_, {});
  ASSERT_EQ(mkfifo(folder_.path("pipe").c_str(), 0600), 0);
  std::filesystem::create_symlink("blob", folder_.path("link"));
  const auto refused = [&](const std::string& name, std::string_view cause) {
    return throws_with<InputError>([&] { read_safetensors(folder_.path(name)); }, {name, cause});
  };
  EXPECT_TRUE(refused("t.safetensor", "no such file. Did you mean \"t.safetensors\"?"));
  EXPECT_TRUE(refused(".", "folder"));
  EXPECT_TRUE(refused("pipe", "a pipe or a device"));
  EXPECT_TRUE(refused("link", "link to blob"));
}

TEST_F(Safetensors, EveryCutIsRefusedAndNoChangedByteEscapesTheFile) {
  write_safetensors(path_, assorted());
  const std::string whole = contents_of(path_);
  for (size_t i = 0; i < whole.size(); ++i) {
    SCOPED_TRACE(i);
    std::string changed = whole;
    changed[i] = "0123456789[]{},:\"-\xff"[random_bits(1, i) % 19];
    try {
      const SafetensorsReader reader(folder_.write("changed" + std::to_string(i), changed));
      for (const StoredTensor& tensor : reader.tensors()) {
        EXPECT_LE(tensor.offset + tensor.bytes, std::ssize(whole));
      }
    } catch (const InputError& error) {
      EXPECT_NE(std::string(error.what()).find("changed"), std::string::npos);
    }
    std::filesystem::resize_file(path_, whole.size() - 1 - i);
    EXPECT_THROW(read_safetensors(path_), InputError);
  }
}

TEST_F(Safetensors, AFileThatShrinksIsAnError) {
  write_safetensors(path_, {{"a", counting_floats({100})}});
  const SafetensorsReader reader(path_);
  std::filesystem::resize_file(path_, 200);
  std::vector<std::byte> out(400);
  EXPECT_TRUE(
      throws_with<RunError>([&] { reader.read(reader.at("a"), 0, out); }, {path_, "shrank"}));
}

TEST_F(Safetensors, PiecesComeInAnyOrderAndTheOldFileStaysUntilPublishing) {
  folder_.write("t.safetensors", "old");
  const HostTensor a = counting_floats({2, 3});
  SafetensorsWriter writer(path_, {{"a", a.type}});
  writer.write(0, 8, std::span(a.bytes).subspan(8));
  writer.write(0, 0, std::span(a.bytes).first(8));
  EXPECT_THROW(writer.write(0, 4, a.bytes), std::out_of_range);
  EXPECT_EQ(contents_of(path_), "old");
  writer.publish();
  EXPECT_EQ(read_safetensors(path_).at("a"), a);
  EXPECT_EQ(names_in(folder_.path()), Names{"t.safetensors"});
}

TEST_F(Safetensors, NamesThatCannotBeSavedAreRefusedAndLeaveNoFile) {
  const TensorType type{DType::kF32, {1}};
  EXPECT_THROW(SafetensorsWriter(path_, {{"a", type}, {"a", type}}), InputError);
  EXPECT_THROW(SafetensorsWriter(path_, {{"__metadata__", type}}), InputError);
  EXPECT_THROW(SafetensorsWriter(path_, {{"\xff", type}}), InputError);
  EXPECT_TRUE(names_in(folder_.path()).empty());
}

}  // namespace
}  // namespace sortie
