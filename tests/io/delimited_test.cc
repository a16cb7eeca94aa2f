#include <gtest/gtest.h>

#include <numeric>

#include "base/temporary_folder.h"
#include "base/types.h"
#include "runtime/io/dataset.h"
#include "runtime/io/safetensors.h"
#include "sortie/errors.h"
#include "tests/support/checks.h"
#include "tests/support/host_tensors.h"

namespace sortie {
namespace {

using Ints = std::vector<int64_t>;
using Column = DataRequest::Column;

const Column kIds{"ids", {DType::kI64, {kBatch, 4}}, 2};
const Column kLabel{"y", {DType::kI64, {kBatch}}};
const Column kLengths{"n", {DType::kI64, {kBatch}}};
const Column kPair{"x", {DType::kF32, {kBatch, 2}}};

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
           "4\t\t\t1\r\n8\t15\t16\t2\r\n\t\t\t3\r\n",
           "\"4\",\"1\"\n\"8\", \"15\", \"16\", \"2\"\n\"3\",\"\"\n",
           "4.0,1.0\n8.0,1.5e1,+16,2\n3.00\n",
           "sep=;\n4,0;1,0\n8;15;16;2\n3\n",
           "The label of each review\nReviews, by word\n\nw1,w2,w3,y\n4,,,1\n8,15,16,2\n,,,3\n",
           "Label,0,1,2\n1,4,,\n2,8,15,16\n3,,,\n",
           "y,ids\n1,4\n2,8,15,16\n3\n",
           "\ufeff\"y\",\"ids\"\n1,4\n2,8 15 16\n3,\n",
           "w3,y,w2,w1\n,1,,4\n16,2,15,8\n,3,,\n",
           "ids.2,ids_1,Y,IDS\n,,1,4\n16,15,2,8\n,,3,\n",
           "# y ids\n1 4\n2 8 15 16\n3\n",
           "y,n,w1,w2,w3\n1,1,4,0,0\n2,3,8,15,16\n3,0,0,0,0\n",
           "y,ids,note\n1,4,good; really\n2,8 15 16,a &amp; b\n3,,caf\xe9\n",
           "note,y,ids\n\"two\nlines\",1,4\n\"\r\n5,6\r\n\",2,\"[8 15\n 16]\"\nlabel,3,\n",
           "\"a\nnote\",y,ids\nx,1,4\ny,2,8 15 16\nids,3,\n",
           "id,y,w1,w2,w3\n7,1,4,,\n8,2,8,15,16\n9,3,,,\n",
           "Unnamed: 0,y,a,b,c\n0,1,4,,\n1,2,8,15,16\n2,3,,,\n",
           "w1,w2,w3,y,fold\n4,,,1,7\n8,15,16,2,\n,,,3,7\n",
           "y,w1,w2,w3,weight\n1,4,,,7\n2,8,15,16,7\n3,,,,7\n",
           "y,n,a,b,c\n1,1,4\n2,3,8,15,16\n3,0\n",
           "ids,,,y\n4,,,1\n8,15,16,2\n,,,3\n",
           "y,ids,Unnamed: 2,Unnamed: 3\n1,4,,\n2,8,15,16\n3,,,\n",
           "id,y,text\n7,1,4\n8,2,8 15 16\n9,3,\n",
           "# a \"comment\", 1\ny,w1,w2,w3\n1,4\n2,8,15,16\n3\n",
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
           {"4,1\n4,1\n\"8,2\n4,1\n", "never closed"},
           {"y,ids,note\n1,4,ok\n2,8,\"a\" b\n3,9,\"c\"\n", "a quote stands within a cell"},
           {"\ny,ids\nnumber,id\n1,4\n", "\"id\""},
           {"y,ids\n1,4\n# a comment\n", "\"#\""},
           {"name,y,ids\nfirst,1,4\nTotal,1,4\n,,\n", "a total"},
           {"y,ids\n1,4\ny,ids\n1,4\n", "needs a number"},
           {"y,ids\n1,4\n\"\"\n", "0 numbers"},
           {"\n\nNA,NA\n4,1\n", "neither a row of numbers nor a header"},
           {"\n\nwords,stars\n4,1\n", "neither a row of numbers nor a header"},
           {"\n\nnote,4,1\nnote,ids,y\nnote,4,1\n", "\"note\""},
           {"\n\n0,1,2\n4,8,1\n", "pandas"},
           {"\n\ny,ids,Y\n1,4,1\n", "twice"},
           {"\n\nclass,ids,label\n1,4,1\n", "could be input \"y\""},
           {"ids,y\n4,1\n8,15,16,2\n", "4 cells"},
           {"y,n,ids\n1,1,4\n1,2,4\n", "\"n\" is 2"},
           {"4,,1\n8,15,2\n16,23,\n", "line 3 ends in cell 2"},
           {"w1,w2,y\n4,8,1\n15,16,\n", "0 numbers for input \"y\""},
           {"w1,w2,y\n4,8,1\n15,16,23,2\n", "4 cells"},
           {"\n\nid,y,first,second\n7,1,4,8\n", "both \"id\" and \"second\""},
           {"\n\nid,stars,ids\n7,1,4 8\n", "where input \"y\" is"},
           {"\n\n#N/A,#REF!\n4,1\n", "#N/A"},
           {"4,1\n4,1\n\"8,15\",2\n", "by spaces"},
           {"1;4 8\n2;15\n16 23;3\n", "2 numbers for input \"y\""},
           {"4 8;1\n15;2\n16 23\n", "0 numbers for input \"y\""},
           {"4 8;1\n15;2\n16;23;3\n", "3 cells"},
           {"\n\ngood film,yes\n", "replace each word"},
       }) {
    EXPECT_TRUE(throws_with<InputError>([this, &rows = text] { open(rows); },
                                        {"line 3 of", "rows.csv", cause}));
  }
  EXPECT_TRUE(throws_with<InputError>([&] { open(",,\n\n"); }, {"rows.csv", "no row"}));
  EXPECT_TRUE(throws_with<InputError>([&] { open(as_utf16("4,1\n")); }, {"rows.csv", "UTF-16"}));
}

TEST_F(Delimited, FixedInputsAndSeveralSequencesReadToo) {
  EXPECT_EQ(read_all<float>(*open("0,5;-2;1\n1e1;3;0\n", {kPair, kLabel}), 0),
            (std::vector<float>{0.5, -2, 10, 3}));
  EXPECT_EQ(read_all<float>(*open("id,x1,x2,y,fold\n7,4,8,1,9\n", {kPair, kLabel}), 0),
            (std::vector<float>{4, 8}));
  const Column tags{"tags", kIds.type, 2};
  EXPECT_EQ(read_all(*open("4 8;1 2\n", {kIds, tags, kLengths}), 1), (Ints{1, 2, 0, 0}));
  EXPECT_TRUE(throws_with<InputError>(
      [&] {
        open("4 8;1\n", {kIds, tags, kLengths});
      },
      {"line 1", "same lengths"}));
}

TEST_F(Delimited, ANumberThatCanBeReadTwoWaysIsRefused) {
  const auto read = [&](const std::string& text) {
    return read_all<float>(*open(text, {kPair, kLabel}), 0);
  };
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"1,500\t0.25\t1\n", "thousands"},
           {"-1,500;4;1\n", "thousands"},
           {"\"35,000\",4,1\n", "thousands"},
           {"1.500;950;1\n", "thousands"},
           {"1.500;0,25;1\n", "decimal comma"},
           {"y,x1,x2,note\n1,1,500,4,\n", "5 cells"},
           {"x1,y,fold\n4,1,9\n", "1 number for input \"x\""},
       }) {
    EXPECT_TRUE(throws_with<InputError>([&, &rows = text] { read(rows); }, {"line", cause}));
  }
  EXPECT_EQ(read("1.500;0.25;1\n"), (std::vector<float>{1.5, 0.25}));
  EXPECT_EQ(read("1.500,950,1\n"), (std::vector<float>{1.5, 950}));
  EXPECT_EQ(read("1,50;0,125;1\n"), (std::vector<float>{1.5, 0.125}));
}

TEST_F(Delimited, LaterFilesGiveAnInputTheSameColumnsByName) {
  const auto with = [&](const std::string& text) {
    return open_dataset(
        {.paths = {folder_.write("a.csv", "y,age,height\n0,1,2\n"), folder_.write("b.csv", text)},
         .columns = {kPair, kLabel}});
  };
  const std::vector<float> expected{1, 2, 3, 4};
  EXPECT_EQ(read_all<float>(*with("Height,y,id,age\n4,0,9,3\n"), 0), expected);
  EXPECT_EQ(read_all<float>(*with("x10,y,x9\n4,0,3\n"), 0), expected);
  EXPECT_TRUE(throws_with<InputError>([&] { with("y,age,weight\n0,3,4\n"); },
                                      {"b.csv", "no column \"height\""}));
}

TEST_F(Delimited, TheOnlyInputMayHaveAnyHeaderButMissingValuesAreNone) {
  EXPECT_EQ(read_all<float>(*open("age,height\n1,2\n", {kPair}), 0), (std::vector<float>{1, 2}));
  EXPECT_TRUE(throws_with<InputError>([&] { open("nan,nan\n1,2\n", {kPair}); }, {"line 1"}));
}

TEST_F(Delimited, StoredSequencesMayBeNarrowerThanTheirMaximum) {
  const auto with_length = [&](int64_t length) {
    write_safetensors(folder_.path("narrow.safetensors"),
                      {{"ids", HostTensor::of(DType::kI64, {2, 2}, Ints{5, 6, 7, 9})},
                       {"y", HostTensor::of(DType::kI64, {2}, Ints{2, 3})},
                       {"n", HostTensor::of(DType::kI64, {2}, Ints{length, 1})}});
    return open_dataset(
        {.paths = {folder_.path("narrow.safetensors")}, .columns = {kIds, kLabel, kLengths}});
  };
  EXPECT_EQ(read_all(*with_length(2), 0), (Ints{5, 6, 0, 0, 7, 0, 0, 0}));
  EXPECT_TRUE(throws_with<InputError>([&] { with_length(3); }, {"row 0", "0 to 2"}));
}

TEST_F(Delimited, LinesKeepTheirNumbersThroughoutALargeFile) {
  std::string text = "\r\n\r\n\r\n\r\n\r\n\r\n\n\n\n\n";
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
