#include "graph/load/job_loader.h"

#include <fmt/core.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/json_util.h>
#include <gtest/gtest.h>

#include <filesystem>

#include "base/temporary_folder.h"
#include "sortie/errors.h"
#include "tests/support/checks.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

// Every spelling that the text format has, and every type of field.
constexpr std::string_view kJob = R"(# a comment
version: 1; seed: 18446744073709551615, steps: 0x10
mesh < dp: 2 order: ["pp", 'dp'] order: "m" "p" >
schedule: { micro_batches: 04 }
program {
  input { name: "x\t\"\303\251é" dtype: I64 shape: [-1, 6] shape: [] }
  input [{ name: "y" dtype: 3 },
         { name: "z" }]
  param { name: "w" split: 0 frozen: t sparse: False init { normal: 2.5e-2f } }
  task {
    name: "head"
    type: AMPLIFIER
    op {
      inputs: ["a",
               "b"]
      inputs: "c"
      attr { name: "low" f: -inf }
      attr { name: "least" i: -9223372036854775808 }
    }
  }
}
optimizer { lr: 1 eps: .5 momentum: 1. }
)";

Job parsed_by_protobuf(std::string_view text) {
  Job job;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(std::string(text), &job));
  return job;
}

std::string as_json(const Job& job, bool original_names) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = original_names;
  std::string json;
  EXPECT_TRUE(google::protobuf::util::MessageToJsonString(job, &json, options).ok());
  return json;
}

class JobLoader : public testing::Test {
 protected:
  void SetUp() override { testing::internal::CaptureStderr(); }
  void TearDown() override { EXPECT_EQ(testing::internal::GetCapturedStderr(), ""); }

  JobSource read(std::string_view name, std::string_view contents) const {
    return read_job(folder_.write(name, contents));
  }

  std::string reread(std::string_view name, std::string_view contents) const {
    return read(name, contents).job.DebugString();
  }

  testing::AssertionResult refuses(std::string_view name, std::string_view contents,
                                   std::string_view message) const {
    return throws_with<InputError>([&] { read(name, contents); }, {message});
  }

  TemporaryFolder folder_;
};

TEST_F(JobLoader, ReadsEveryFormAsProtobufDoes) {
  const Job job = parsed_by_protobuf(kJob);
  for (const auto& [extension, contents] :
       std::vector<std::pair<std::string, std::string>>{{".pbtxt", std::string(kJob)},
                                                        {".txtpb", job_to_text(job)},
                                                        {".json", as_json(job, true)},
                                                        {".JSON", as_json(job, false)},
                                                        {".pb", job.SerializeAsString()}}) {
    EXPECT_EQ(reread("job" + extension, contents), job.DebugString()) << extension;
    EXPECT_EQ(reread("job.unknown", contents), job.DebugString()) << extension;
  }
}

TEST_F(JobLoader, ReadsTheLooseSpellingsOfJson) {
  EXPECT_EQ(reread("job.json", R"({"steps": 1e3, "seed": "7", "threads": null, "mesh": null,
                                   "optimizer": {"lr": "0.5"}, "schedule": {"chunks": 2.0}})"),
            parsed_by_protobuf("steps: 1000 seed: 7 optimizer { lr: 0.5 } schedule { chunks: 2 }")
                .DebugString());
}

TEST_F(JobLoader, ReadsTheEscapesOfJson) {
  EXPECT_EQ(read("job.json", R"({"devic\u0065": "a\/\"#\ud83d\ude00"})").job.device(), "a/\"#😀");
}

TEST_F(JobLoader, RefusesInJsonWhatOnlyTheTextFormatAllows) {
  for (const char* text :
       {R"({"steps": 1 "seed": 2})", R"({"steps": 0x10})", R"({'steps': 1})", R"({"mesh" {}})",
        R"({"mesh": <>})", R"({"device": "\x41"})", R"({"steps": 1;})",
        R"({"optimizer": {"lr": inf}})", "{\"steps\": 1} # a"}) {
    EXPECT_TRUE(refuses("job.json", text, ":1: this is not valid JSON")) << text;
  }
}

TEST_F(JobLoader, ReadsFilesAsOtherSystemsSaveThem) {
  const std::string expected = parsed_by_protobuf("steps: 3 device: 'é'").DebugString();
  const std::u16string wide = u"\ufeff# c\r\nsteps: 3 device: 'é'";
  std::string little;
  std::string big;
  for (const char16_t unit : wide) {
    little += {static_cast<char>(unit & 0xff), static_cast<char>(unit >> 8)};
    big += {static_cast<char>(unit >> 8), static_cast<char>(unit & 0xff)};
  }
  for (const std::string& contents :
       {"\xef\xbb\xbfsteps: 3\r\ndevice: 'é'\r\n"s, "# c\rsteps: 3\rdevice: 'é'"s,
        "\xef\xbb\xbf{\"steps\": 3, \"device\": \"é\"}"s}) {
    EXPECT_EQ(reread("job.pbtxt", contents), expected);
    EXPECT_EQ(reread("job", contents), expected);
  }
  for (const std::string& contents : {little, big, little.substr(2)}) {
    EXPECT_TRUE(refuses("job.pbtxt", contents, "save it as UTF-8"));
    EXPECT_TRUE(refuses("job", contents, "save it as UTF-8"));
  }
}

TEST_F(JobLoader, KnowsTheLineOfEachFieldAndListElement) {
  const auto expect_lines = [&](const char* name, std::string_view contents,
                                const std::vector<std::pair<std::string, int>>& lines) {
    const SourceMap map = read(name, contents).map;
    for (const auto& [field, line] : lines) {
      EXPECT_EQ(map.where(field), fmt::format("{}:{}", folder_.path(name), line)) << field;
    }
  };
  expect_lines("job.pbtxt", kJob,
               {{"steps", 2},
                {"mesh.order[2]", 3},
                {"program.input[0].shape[1]", 6},
                {"program.input[1].name", 7},
                {"program.input[2].name", 8},
                {"program.task[0]", 10},
                {"program.task[0].stage", 10},
                {"program.task[0].type", 12},
                {"program.task[0].op[0].inputs[0]", 14},
                {"program.task[0].op[0].inputs[1]", 15},
                {"program.task[0].op[0].inputs[2]", 16},
                {"program.task[0].op[0].attr[1].i", 18}});
  expect_lines("job.json", R"({"schedule": {
                                "microBatches": 4
                               }, "program": {"input": [
                                 {"shape": [-1
                                    , 6]},
                                 {"name": "y"}]}})",
               {{"schedule", 1},
                {"schedule.micro_batches", 2},
                {"program.input[0].shape[0]", 4},
                {"program.input[0].shape[1]", 5},
                {"program.input[1].name", 6}});
}

TEST_F(JobLoader, TextErrorsGiveTheLineTheCauseAndTheNearestName) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"\nstesp: 1", R"(:2: a job has no field "stesp". Did you mean "steps"?)"},
           {"program { task { op {\ninput: 'x' } } }",
            R"(:2: program.task[0].op[0] has no field "input". Did you mean "inputs"?)"},
           {"batch_size: 8", R"(It belongs in "data".)"},
           {"mesh { dp: 2\nsteps: 1", R"(:2: mesh has no field "steps". It belongs one level up)"},
           {"program { input { dtype: f32 } }", R"("dtype" cannot be f32. Did you mean "F32"?)"},
           {"program { input { dtype: 'F32' } }", "Write it without quotes."},
           {"program { input { dtype: 99 } }", R"("dtype" cannot be 99.)"},
           {"steps: 1\nsteps: 2", R"(:2: "steps" is given twice: it is also on line 1)"},
           {"mesh {}\nmesh {}", R"(:2: "mesh" is given twice)"},
           {"program { param { init { normal: 1 uniform: 1 } } }", R"("normal" and "uniform")"},
           {"steps: 1.5", R"(:1: "steps" takes a whole number, not 1.5.)"},
           {"steps: '5'", R"(not the string "5")"},
           {"steps: [5]", "not a list"},
           {"steps { }", "not braces"},
           {"mesh: 2", "takes fields in braces"},
           {"device: cpu", "takes a string in quotes, not cpu"},
           {"threads: 3000000000", "out of range"},
           {"seed: -1", "out of range"},
           {"data { shuffle: yes }", "takes true or false"},
           {"program { param { shape: [1,024] } }", "024 would be read in octal, as 20"},
           {"steps = 5", R"(:1: expected ":" or "{" after "steps", found "=".)"},
           {"// note", R"(Comments start with "#".)"},
           {"\nmesh {\ndp: 2\n", R"(:3: expected "}" to close line 2, but the file ends.)"},
           {"mesh { order: ['dp' }", R"(expected "," or "]")"},
           {"\ndevice: \"cpu\nsteps: 1", ":2: a string is not closed"},
           {R"(weights: "C:\models")", "unknown escape"},
           {"\n\ndevice: “cpu”", ":3: only strings may have non-ASCII text. This line has curly"},
           {"steps:\u00a01", "no-break space"},
           {"\ndevice: '\xe9'", ":2: found the byte 0xe9, so this is not text in UTF-8"},
           {"\ndevice: 'a\\351'", ":2: \"a...\" is not valid UTF-8"},
           {"\n\0"s, ":2: found the byte 0x00"},
           {"weights: ''", R"(:1: "" is not a path.)"},
           {"# nothing\n", "job.pbtxt: this job is empty"},
           {"", "job.pbtxt: this job is empty"}}) {
    EXPECT_TRUE(refuses("job.pbtxt", text, message));
  }
}

TEST_F(JobLoader, JsonErrorsGiveTheLineTheCauseAndTheNearestName) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"{\"mesh\":\n{\"dpp\": 2}}", R"(:2: mesh has no field "dpp". Did you mean "dp"?)"},
           {"{\"a\\nb\": 1}", R"(no field "a\nb")"},
           {"{\"data\": {\"batchSize\": 1,\n\"batch_size\": 2}}",
            R"(:2: "batch_size" is given tw)"},
           {R"({"mesh": {"order": ["dp"], "order": ["pp"]}})", R"("order" is given twice)"},
           {R"({"program": {"task": [{"type": "SINC"}]}})", R"(Did you mean "SINK"?)"},
           {R"({"steps": 1.5})", "takes a whole number, not 1.5"},
           {R"({"steps": true})", "takes a whole number, not true"},
           {R"({"seed": 18446744073709551616})", "out of range"},
           {R"({"device": 1})", "takes a string in quotes"},
           {R"({"mesh": {"order": [null]}})", "not null"},
           {R"({"mesh": {"order": [["dp"]]}})", "a list inside a list"},
           {"{\"steps\": 1,\n}", ":2: this is not valid JSON: unexpected '}'"},
           {"{\"steps\": 1}\n{}", ":2: this is not valid JSON"},
           {"{\n“steps”: 1}", "curly quotes"},
           {"{\"device\": \"\xe9\"}", "not text in UTF-8"},
           {"{\n  // note\n}",
            ":2: this is not valid JSON: invalid literal. The line reads: // note"},
           {"[1]", "one object"},
           {"{}", "this job is empty"}}) {
    EXPECT_TRUE(refuses("job.json", text, message));
  }
}

TEST_F(JobLoader, RefusesABinaryJobThatItDoesNotFullyUnderstand) {
  Job job = parsed_by_protobuf("device: 'cpu' program { task {} task {} input {} }");
  std::string bytes = job.SerializeAsString();
  EXPECT_TRUE(refuses("job.pb", bytes.substr(0, bytes.size() - 1), "cut short"));
  bytes.back() = '\xff';
  EXPECT_TRUE(refuses("job.pb", bytes, "damaged"));
  EXPECT_TRUE(refuses("job.pb", kJob, "Rename it"));

  Task* task = job.mutable_program()->mutable_task(1);
  Task::GetReflection()->MutableUnknownFields(task)->AddVarint(99, 1);
  EXPECT_TRUE(refuses("job.pb", job.SerializeAsString(), "program.task[1]: field number 99"));
  job.mutable_program()->mutable_input(0)->set_dtype(static_cast<ElementType>(42));
  EXPECT_TRUE(refuses("job.pb", job.SerializeAsString(), R"("dtype" cannot be 42)"));
  job.set_version(2);
  EXPECT_TRUE(refuses("job.pb", job.SerializeAsString(), "format version 2"));
}

TEST_F(JobLoader, NamesALaterVersionBeforeItsUnknownFields) {
  EXPECT_TRUE(refuses("job.pbtxt", "novel { version: 1 list: [{}] }\nversion: 2",
                      ":2: this job has format version 2"));
  EXPECT_TRUE(refuses("job.json", "{\"novel\": [{\"version\": 1}],\n\"version\": 2}",
                      ":2: this job has format version 2"));
  EXPECT_TRUE(refuses("job.json", R"({"zz":1,"version":"2"})", "format version 2"));
  EXPECT_TRUE(refuses("job.json", R"({"zz":"\/","version":2})", "format version 2"));
  EXPECT_TRUE(refuses("job.pbtxt", "zz: 1 version: 0x2", "format version 2"));
  EXPECT_TRUE(refuses("job.json", R"({"zz":1,"version":[2]})", R"(no field "zz")"));
  EXPECT_TRUE(refuses("job.pbtxt", "novel { version: 2 }", R"(no field "novel")"));
  EXPECT_TRUE(refuses("job.pbtxt", "version: 0", "format version 0"));
}

TEST_F(JobLoader, SurvivesDeepNestingAndEveryCutOffFile) {
  std::string nested;
  for (int i = 0; i < 100'000; ++i) nested += "program {";
  EXPECT_TRUE(refuses("job.pbtxt", nested, R"(no field "program")"));
  EXPECT_TRUE(refuses("job.json", "{\"steps\":" + std::string(100'000, '['), "not a list"));

  const std::string json = as_json(parsed_by_protobuf(kJob), true);
  for (size_t size = 1; size < json.size(); ++size) {
    ASSERT_TRUE(refuses("job.json", json.substr(0, size), "job.json:1: ")) << size;
  }
  for (size_t size = kJob.find("program") + 1; size < kJob.find("}\noptimizer"); ++size) {
    ASSERT_TRUE(refuses("job.pbtxt", kJob.substr(0, size), "job.pbtxt:")) << size;
  }
}

TEST_F(JobLoader, NamesWhatIsNotAJobFile) {
  const auto refuses_path = [](const std::string& path, std::string_view cause) {
    return throws_with<InputError>([&] { read_job(path); }, {path, cause});
  };
  EXPECT_TRUE(refuses_path(folder_.path("absent.pbtxt"), "No such file"));
  EXPECT_TRUE(refuses_path(folder_.path(), "a folder"));
  EXPECT_TRUE(refuses_path("/dev/null", "a pipe or a device"));
  fs::resize_file(folder_.write("huge", ""), 1 << 27);
  EXPECT_TRUE(refuses_path(folder_.path("huge"), "128.0 MiB is too large"));
}

TEST_F(JobLoader, PathsAreRelativeToTheJobFileEvenBehindALink) {
  const fs::path root = fs::canonical(folder_.path());
  fs::create_directories(root / "real/jobs");
  fs::create_directory_symlink(root / "real/jobs", root / "link");
  folder_.write("link/job.pbtxt", R"(weights: "./w" model { path: "../m" }
      data { path: ["a/b", "/c"] } validation { path: "v" })");
  const Job job = read_job(root / "link/job.pbtxt").job;
  EXPECT_EQ(job.weights(), root / "link/w");
  EXPECT_EQ(job.model().path(), root / "real/m");
  EXPECT_EQ(job.data().path(0), root / "link/a/b");
  EXPECT_EQ(job.data().path(1), "/c");
  EXPECT_EQ(job.validation().path(0), root / "link/v");

  const fs::path relative = fs::relative(root / "real/jobs/job.pbtxt");
  EXPECT_EQ(read_job(relative).job.weights(), root / "real/jobs/w");
}

}  // namespace
}  // namespace sortie
