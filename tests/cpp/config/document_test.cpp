#include <algorithm>
#include <fstream>

#include <rapidcheck.h>

#include "engine/config/yaml/value.h"
#include "tests/cpp/config/expect_error.h"
#include "tests/cpp/support/temporary_directory.h"

namespace shardline::config {
namespace {

using tests::throws_with_message;

std::string repeat_string(std::string_view text, int repeat_count) {
  std::string result;
  for (int i = 0; i < repeat_count; ++i) result += text;
  return result;
}

TEST(Document, ByteOrderMarkAndLineEndingsPreserveValuesAndLineNumbers) {
  const std::string text = "\xef\xbb\xbfzero:\r\n  stage: 3\r\n  units: Block\r\n";
  EXPECT_EQ(parse(text).zero.stage, 3);
  EXPECT_THAT(parse(text).zero.units, testing::ElementsAre("Block"));
  expect_config_error(text + "threads: 0\r\n", "a.yaml:4: threads");
  EXPECT_EQ(parse("# A comment.\r\rthreads: 2\r").threads, 2);
}

TEST(Document, AcceptsJsonWithCommentsTabsAndTrailingCommas) {
  const std::string text =
      "\xef\xbb\xbf// It's a heading.\r\n{\r\n\t\"threads\"\t:\t2,# \"Two\r\n"
      "\t/* \"graphs\": true,\r\n\t*/ \"zero\": {\"stage\":3// Three.\r\n"
      "\t\t, \"units\": [\"a//b\", \"/* \\\" # */\",],},\r\n";
  const ParsedConfig config = parse(text + "} // The end.");
  EXPECT_EQ(config.threads, 2);
  EXPECT_FALSE(config.graphs);
  EXPECT_EQ(config.zero.stage, 3);
  EXPECT_THAT(config.zero.units, testing::ElementsAre("a//b", "/* \" # */"));
  expect_config_error(text + "\"timeout\": 0}", "a.yaml:7: timeout");
  expect_config_error("{\n/* \"threads\": 2}", "a.yaml:2", "Close it with */");
}

TEST(Document, SlashesInUnquotedScalarsAreNotComments) {
  EXPECT_THAT(parse("{offload: {paths: [a//b, /c/*, 1/d]}}").offload.paths,
              testing::ElementsAre("a//b", "/c/*", "1/d"));
  EXPECT_THAT(parse("offload:\n  paths: //a").offload.paths, testing::ElementsAre("//a"));
}

TEST(Document, MergeKeyPrefersExplicitKeysThenEarlierSources) {
  const ParsedConfig config = parse(R"(
optimizer:
  <<: [{lr: &small 0.25, eps: 1}, {lr: 9, weight_decay: *small}]
  eps: 2
)");
  EXPECT_EQ(config.optimizer.defaults.lr, 0.25);
  EXPECT_EQ(config.optimizer.defaults.weight_decay, 0.25);
  EXPECT_EQ(config.optimizer.defaults.eps, 2);
  expect_config_error("zero: {<<: 3}", "<< merges maps");
}

TEST(Document, RejectsInputThatWouldBeSilentlyDropped) {
  expect_config_error("zero:\n  stage: 1\n  stage: 2\n", "a.yaml:3", "zero.stage",
                      "set at a.yaml:2");
  expect_config_error("threads: 1\n---\nthreads: 2\n", "a.yaml:2", "second document");
  expect_config_error(R"({"threads": 1} {"threads": 2})", "second document");
  expect_config_error("zero:\n  units: \"Block\nthreads: 2\n", "Close the quote");
  expect_config_error("offload: {paths: !ENV SWAP}", "!ENV");
  EXPECT_EQ(parse("---\nthreads: !!int 2\n...\n").threads, 2);
}

TEST(Document, SyntaxErrorsNameTheLineAndTheLikelyCause) {
  expect_config_error("threads: 1\nzero: {stage: 3]\n", "a.yaml:2: invalid YAML", "stage: 3]");
  expect_config_error("zero:\n\tstage: 3\n", "a.yaml:2", "not tabs");
  expect_config_error("zero:\n  stage: 3\n\tunits: Block\n", "a.yaml:3", "not tabs");
  expect_config_error("zero: {units: [*.layers]}", "Put quotes");
  expect_config_error("threads:\u00a02  # Pasted.\ntimeout: 1\n", "a.yaml:1", "plain space");
  expect_config_error("threads:\u00a02\nzero:\n  stage: 1\n", "Line 1 has a no-break space");
  expect_config_error("```yaml\nthreads: 2\n```\n", "Markdown fence");
  expect_config_error("[a]: 1", "a key must be a name");
  expect_config_error(",", "a.yaml");
}

TEST(Document, SizeDepthAndAliasesAreBounded) {
  const std::string max_size_text(kMaxDocumentSize.value(), '#');
  EXPECT_NO_THROW(parse(max_size_text));
  expect_config_error(max_size_text + '#', "256 KiB");
  expect_config_error(repeat_string("[", 5000) + repeat_string("]", 5000), "more than 32 deep");
  expect_config_error("&a [*a]", "inside the value that it refers to");
  expect_config_error("[&a " + repeat_string("x", 100'000) + ", *a, *a]", "aliases expanded");

  std::string wide = "- &0 x\n";
  std::string deep = wide;
  for (int i = 1; i < 40; ++i) {
    wide += fmt::format("- &{0} [*{1}, *{1}, *{1}]\n", i, i - 1);
    deep += fmt::format("- &{} [*{}]\n", i, i - 1);
  }
  expect_config_error(wide, "10000 values");
  expect_config_error(deep, "more than 32 deep");
}

TEST(Document, MessagesEscapeAndTruncateUserInput) {
  expect_config_error(R"(precision: "\e[2J\n{}")", R"("\x1b[2J\n{}")");
  expect_config_error("caf\xe9: 1", R"("caf\xe9")");
  expect_config_error("precision: x" + repeat_string("é", 500),
                      "\"x" + repeat_string("é", 29) + "...\"");
}

TEST(Document, CorruptedTextParsesOrThrowsPrintableMessage) {
  EXPECT_TRUE(rc::check([](const std::vector<std::pair<std::size_t, char>>& mutations) {
    std::string text = "zero: &z {stage: 3, units: [A, 'b.*']}\noptimizer:\n  lr: \"1e-4\"\n";
    for (std::size_t i = 0; i < std::min<std::size_t>(mutations.size(), 3); ++i) {
      text[mutations[i].first % text.size()] = mutations[i].second;
    }
    try {
      parse(text);
    } catch (const ConfigError& error) {
      const std::string message = error.what();
      RC_ASSERT(std::none_of(message.begin(), message.end(),
                             [](unsigned char byte) { return byte < ' '; }));
    }
  }));
}

TEST(Document, LoadErrorNamesFileAndCause) {
  const tests::TemporaryDirectory directory;
  const auto file = directory.get_path() / "train.yaml";
  EXPECT_THAT([&] { load(file); }, throws_with_message<ConfigError>("train.yaml", "No such file"));
  EXPECT_THAT([&] { load(directory.get_path()); },
              throws_with_message<ConfigError>("Is a directory"));

  std::ofstream(file) << "threads: 0";
  EXPECT_THAT([&] { load(file); }, throws_with_message<ConfigError>("train.yaml:1: threads"));
  std::filesystem::resize_file(file, kGiB.value());
  EXPECT_THAT([&] { load(file); }, throws_with_message<ConfigError>("train.yaml", "256 KiB"));
}

}  // namespace
}  // namespace shardline::config
