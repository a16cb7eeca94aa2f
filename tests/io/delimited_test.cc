#include <gtest/gtest.h>

#include <numeric>

#include "base/temporary_folder.h"
#include "base/types.h"
#include "runtime/io/dataset.h"
#include "runtime/io/safetensors.h"
#include "sortie/errors.h"
#include "tests/support/checks.h"

namespace sortie {
namespace {

using Ints = std::vector<int64_t>;
using Column = DataRequest::Column;

const Column kIds{"ids", {DType::kI64, {kBatch, 4}}, 2};
const Column kLabel{"y", {DType::kI64, {kBatch}}};
const Column kLengths{"n", {DType::kI64, {kBatch}}};

template <typename T = int64_t>
std::vector<T> read_all(const Dataset& data, int column) {
  Ints rows(data.rows());
  std::iota(rows.begin(), rows.end(), 0);
  std::vector<T> values(rows.size() * data.columns()[column].type.shape.elements(1), 77);
  data.read(column, rows, reinterpret_cast<std::byte*>(values.data()));
  return values;
}

std::string as_utf16(std::string_view ascii) {
  std::string wide = "\xff\xfe";
  for (const char letter : ascii) wide += {letter, '\0'};
  return wide;
}

class Delimited : public testing::Test {
 protected:
  std::unique_ptr<Dataset> open(const std::string& text,
                                const std::vector<Column>& columns = {kIds, kLabel, kLengths}) {
    return open_dataset({.paths = {folder_.write("rows.csv", text)}, .columns = columns});
  }

  TemporaryFolder folder_;
};

TEST_F(Delimited, EveryWayOfSavingTheRowsReadsTheSame) {
  for (const std::string& text : std::vector<std::string>{
           "4,1\n8,15,16,2\n3\n",
           "\ufeff4,1,,\r\n\r\n8,15,16,2\r\n,,,\r\n3,,,",
           "4;1\r8;15;16;2\r3\r",
           "4 1\n 8  15 16 2 \n3\n",
           as_utf16("4\t1\r\n8\t15\t16\t2\r\n3\r\n"),
           "\"4\",\"1\"\n\"8\", \"15\", \"16\", \"2\"\n\"3\",\"\"\n",
           "\"4,1\"\n\"8,15,16,2\"\n3\n",
           "4.0,1.0\n8.0,1.5e1,+16,2\n3.00\n",
           "sep=;\n4,0;1,0\n8;15;16;2\n3\n",
           "Reviews, by word\n\nw1,w2,w3,y\n4,,,1\n8,15,16,2\n,,,3\n",
           "Label,0,1,2\n1,4,,\n2,8,15,16\n3,,,\n",
           "ids,y\n4,1\n8,15,16,2\n3\n",
           "id,y,w1,w2,w3\n7,1,4,,\n8,2,8,15,16\n9,3,,,\n",
           "Unnamed: 0,y,a,b,c\n0,1,4,,\n1,2,8,15,16\n2,3,,,\n",
           "w1,w2,w3,y,fold\n4,,,1,7\n8,15,16,2,\n,,,3,7\n",
           "y,w1,w2,w3,weight\n1,4,,,7\n2,8,15,16,7\n3,,,,7\n",
           "y,n,a,b,c\n1,1,4\n2,3,8,15,16\n3,0\n",
           "ids,,,y\n4,,,1\n8,15,16,2\n,,,3\n",
           "y,ids,Unnamed: 2,Unnamed: 3\n1,4,,\n2,8,15,16\n3,,,\n",
           "id,y,text\n7,1,4\n8,2,8 15 16\n9,3,\n",
           "y,w1,w2,w3\nnumber,id,id,id\n# a comment\n1,4\n2,8,15,16\n3\n",
           "1;4\n2;8 15 16\n3;\n",
           "4;1\n8 15 16;2\n;3\n",
           ",y,ids\n0,1,[4]\n1,2,\"[8, 15, 16]\"\n2,3,[]\n",
           "text,ids,source,y\n\"a, \"\"b\"\"\",4,9,1\nc d e,8 15 16,9,2\n,,9,3\n",
       }) {
    SCOPED_TRACE(text);
    const auto data = open(text);
    EXPECT_EQ(read_all(*data, 0), (Ints{4, 0, 0, 0, 8, 15, 16, 0, 0, 0, 0, 0}));
    EXPECT_EQ(read_all(*data, 1), (Ints{1, 2, 3}));
    EXPECT_EQ(read_all(*data, 2), (Ints{1, 3, 0}));
  }
}

TEST_F(Delimited, WhereTheFileCannotTellTheInputsOrderDoes) {
  EXPECT_EQ(read_all(*open("1,4,8\n2,15\n", {kLabel, kIds, kLengths}), 0), (Ints{1, 2}));
  EXPECT_EQ(read_all(*open("1,4,8\n2,15\n", {kIds, kLabel, kLengths}), 1), (Ints{8, 15}));
}

TEST_F(Delimited, OtherColumnsAreSkippedWhereNoRowHasSeveralIds) {
  EXPECT_EQ(read_all(*open("y,ids,weight\n1,4,7\n2,8,\n"), 0), (Ints{4, 0, 0, 0, 8, 0, 0, 0}));
}

TEST_F(Delimited, ABadRowIsNamedByFileAndLine) {
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"4,1\n\n8,cat,2\n", "cell 2 has \"cat\""},
           {"4,1\r\n\r\n8,1.5,2\r\n", "whole number"},
           {"4;1\n5;2\n1.000;2\n", "thousands"},
           {"4,1\n4,1\n1,2,3,4,5,0\n", "allows 4"},
           {"4,1\n4,1\n8,,15,2\n", "cell 2 has nothing"},
           {"4,1\n4,1\n#N/A,2\n", "#N/A"},
           {"4,1\n4,1\n1e30,2\n", "so large"},
           {"4,1\n4,1\n\"8,2\n", "needs a number"},
           {"4,,1\n8,15,2\n16,23,\n", "line 3 ends in cell 2"},
           {"w1,w2,y\n4,8,1\n15,16,\n", "0 numbers for input \"y\""},
           {"w1,w2,y\n4,8,1\n15,16,23,2\n", "4 cells"},
           {"\n\nid,y,first,second\n7,1,4,8\n", "both \"id\" and \"second\""},
           {"\n\nid,stars,ids\n7,1,4 8\n", "leaves 2 columns"},
           {"\n\n#N/A,#REF!\n4,1\n", "#N/A"},
           {"4,1\n4,1\n\"8,15\",2\n", "by spaces"},
           {"1;4 8\n2;15\n16 23;3\n", "as on line 1"},
           {"4 8;1\n15;2\n16 23\n", "0 numbers for input \"y\""},
           {"4 8;1\n15;2\n16;23;3\n", "3 cells"},
           {as_utf16("ids\ty\n4\t1\n8\tx\n"), "\"x\""},
           {"\n\ngood film,yes\n", "Replace each word"},
       }) {
    EXPECT_TRUE(throws_with<InputError>([this, &rows = text] { open(rows); },
                                        {"line 3 of", "rows.csv", cause}));
  }
  EXPECT_TRUE(throws_with<InputError>([&] { open(",,\n\n"); }, {"rows.csv", "no row"}));
}

TEST_F(Delimited, FixedInputsAndSeveralSequencesReadToo) {
  const Column x{"x", {DType::kF32, {kBatch, 2}}};
  EXPECT_EQ(read_all<float>(*open("0,5;-2;1\n1e1;3;0\n", {x, kLabel}), 0),
            (std::vector<float>{0.5, -2, 10, 3}));
  EXPECT_EQ(read_all<float>(*open("id,x1,x2,y,fold\n7,4,8,1,9\n", {x, kLabel}), 0),
            (std::vector<float>{4, 8}));
  EXPECT_TRUE(throws_with<InputError>(
      [&] {
        open("x1,y,fold\n4,1,9\n", {x, kLabel});
      },
      {"line 1", "where input \"x\" is"}));
  const Column tags{"tags", kIds.type, 2};
  EXPECT_EQ(read_all(*open("4 8;1 2\n", {kIds, tags, kLengths}), 1), (Ints{1, 2, 0, 0}));
  EXPECT_TRUE(throws_with<InputError>(
      [&] {
        open("4 8;1\n", {kIds, tags, kLengths});
      },
      {"line 1", "same lengths"}));
}

// The file is read in blocks, and lines of 7 bytes put a CRLF across the edge of one.
TEST_F(Delimited, LinesKeepTheirNumbersThroughoutALargeFile) {
  std::string text = "\r\n\r\n\r\n\r\n\r\n\r\n\n\n\n\n";
  while (text.size() % 7 != ((256 << 10) + 1) % 7) text += '\n';
  const auto blank = std::ranges::count(text, '\n');
  for (int row = 0; row < 40'000; ++row) text += std::to_string(100 + row % 900) + ",1\r\n";
  const auto data = open(text);
  ASSERT_EQ(data->rows(), 40'000);
  EXPECT_TRUE(data->describe_row(39'999).starts_with("line " + std::to_string(blank + 40'000)));
  Ints ids(2);
  data->read_cut(0, Ints{39'999, 5}, 1, reinterpret_cast<std::byte*>(ids.data()));
  EXPECT_EQ(ids, (Ints{100 + 39'999 % 900, 105}));
}

TEST_F(Delimited, SafetensorsMayFollowAndTheirPaddingIsNeverRead) {
  const auto with_lengths = [&](const Ints& lengths) {
    write_safetensors(folder_.path("more.safetensors"),
                      {{"ids", HostTensor::of(DType::kI64, {2, 4}, Ints{5, 6, -1, -1, 7, 9, 9, 9})},
                       {"y", HostTensor::of(DType::kI64, {2}, Ints{2, 3})},
                       {"n", HostTensor::of(DType::kI64, {2}, lengths)}});
    return open_dataset(
        {.paths = {folder_.write("rows.txt", "4,1\n"), folder_.path("more.safetensors")},
         .columns = {kIds, kLabel, kLengths}});
  };
  EXPECT_EQ(read_all(*with_lengths({2, 1}), 0), (Ints{4, 0, 0, 0, 5, 6, 0, 0, 7, 0, 0, 0}));
  EXPECT_TRUE(throws_with<InputError>([&] { with_lengths({2, 5}); }, {"row 1", "0 to 4"}));
}

}  // namespace
}  // namespace sortie
