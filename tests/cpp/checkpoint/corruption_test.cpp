// Loading, inspecting and exporting corrupt or maliciously crafted checkpoints.
#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cstring>

#include <nlohmann/json.hpp>

#include "base/hash.h"
#include "engine/checkpoint/format/manifest.h"
#include "engine/plan/plan.h"
#include "tests/cpp/checkpoint/fixture.h"

namespace shardline::tests {
namespace {

using checkpoint::to_hex;
using Json = nlohmann::json;
using JsonEdit = std::function<void(Json&)>;

class CorruptCheckpoint : public CheckpointTest {
 protected:
  void SetUp() override {
    CheckpointTest::SetUp();
    trainer_.emplace(make_stepless_workload(DType::kBFloat16), make_config(2, Tier::kDevice),
                     Resources{.accelerator = make_device("cpu").accelerator});
    run_steps(*trainer_, 0, 1);
    trainer_->get_engine().save(get_checkpoint_path());
    run_steps(*trainer_, 1, 2);
    initial_state_ = trainer_->run();
    manifest_text = read_file_contents(get_checkpoint_path() / "manifest.json");
    file_name = Json::parse(manifest_text)["files"][0]["name"];
    file_contents = read_file_contents(get_checkpoint_path() / file_name);
  }

  void write_file(const std::string& path, const std::string& bytes) const {
    std::ofstream(get_checkpoint_path() / path) << bytes;
  }

  // Both recompute the checksums, so that only the edit is invalid.
  void rewrite_manifest(const JsonEdit& edit) const {
    Json document = Json::parse(manifest_text);
    edit(document);
    document.erase("checksum");
    document["checksum"] = to_hex(compute_hash(document.dump()));
    write_file("manifest.json", document.dump());
  }
  void rewrite_header(std::string text, std::int64_t data_size = -1) const {
    const std::string data = file_contents.substr(get_header_size());
    text.resize(round_up(std::ssize(text) + 8, kDiskAlignment.value()) - 8, ' ');
    const std::uint64_t length = text.size();
    text.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
    write_file(file_name, text + data);
    const std::int64_t size = std::ssize(text) + std::max(data_size, std::ssize(data));
    std::filesystem::resize_file(get_checkpoint_path() / file_name, size);
    rewrite_manifest([&](Json& document) {
      document["files"][0].update({{"size", size},
                                   {"header_size", text.size()},
                                   {"header_checksum", to_hex(compute_hash(text))}});
    });
  }
  std::size_t get_header_size() const {
    return Json::parse(manifest_text)["files"][0]["header_size"];
  }
  Json parse_header() const { return Json::parse(file_contents.substr(8, get_header_size() - 8)); }

  // Expects that load() and inspect_checkpoint() throw a message with `location` and `reason`, and
  // that the engine's state is unchanged.
  void expect_rejected(const std::string& location, const std::string& reason) {
    EXPECT_THAT([&] { get_engine().load(get_checkpoint_path()); },
                throws_with_message<CheckpointError>(location, reason));
    EXPECT_THAT([&] { checkpoint::inspect_checkpoint(get_checkpoint_path()); },
                throws_with_message<CheckpointError>(location, reason));
    EXPECT_TRUE(trainer_->run() == initial_state_);
  }
  Engine& get_engine() { return trainer_->get_engine(); }

  std::string manifest_text, file_name, file_contents;  // As saved by SetUp().

 private:
  std::optional<Trainer> trainer_;
  TrainingResult initial_state_;
};

INSTANTIATE_TEST_SUITE_P(On, CorruptCheckpoint, testing::Values("cpu"));

Bytes get_peak_device_memory() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return kKiB * usage.ru_maxrss;
}

TEST_P(CorruptCheckpoint, RejectsTruncatedOversizedMissingAndNonRegularFiles) {
  for (const std::string& bytes :
       {std::string(), file_contents.substr(0, file_contents.size() - 1), file_contents + "x"}) {
    write_file(file_name, bytes);
    expect_rejected(file_name, "but it was saved with");
  }
  std::filesystem::remove(get_checkpoint_path() / file_name);
  expect_rejected(file_name, "(errno 2)");
  ASSERT_EQ(mkfifo((get_checkpoint_path() / file_name).c_str(), 0600), 0);
  expect_rejected(file_name, "not a regular file");
  write_file("manifest.json", manifest_text.substr(0, manifest_text.size() / 2));
  expect_rejected("manifest.json", "unexpected end of input");
  std::filesystem::remove(get_checkpoint_path() / "manifest.json");
  expect_rejected("manifest.json", "no save to that directory has finished");
}

TEST_P(CorruptCheckpoint, DetectsBitFlipsInShardFile) {
  for (std::size_t offset = 0; offset < file_contents.size(); offset += 4099) {
    std::string bytes = file_contents;
    bytes[offset] ^= 1;
    write_file(file_name, bytes);
    const auto throws_checksum_error = throws_with_message<CheckpointError>(file_name, "checksum");
    EXPECT_THAT([&] { checkpoint::inspect_checkpoint(get_checkpoint_path()); },
                throws_checksum_error)
        << offset;
    EXPECT_THAT([&] { get_engine().load(get_checkpoint_path()); }, throws_checksum_error) << offset;
  }
  EXPECT_THAT([&] { get_engine().step(); },
              throws_with_message<UsageError>("Load another checkpoint"));
}

TEST_P(CorruptCheckpoint, DetectsBitFlipsInManifest) {
  for (std::size_t offset = 0; offset < manifest_text.size(); ++offset) {
    std::string text = manifest_text;
    text[offset] ^= 1;
    EXPECT_THROW(checkpoint::Manifest::parse(text), CheckpointError) << offset;
  }
}

TEST_P(CorruptCheckpoint, RejectsMalformedManifests) {
  const std::int64_t huge_value = std::int64_t{1} << 59;
  const std::vector<std::tuple<std::string, Json, std::string>> cases = {
      {"/format", "other", "'format' field is not 'shardline'"},
      {"/version", checkpoint::kFormatVersion + 1, "Upgrade Shardline"},
      {"/id", "../../../../../x", "hexadecimal"},
      {"/ranks", huge_value, "exceeds the maximum of 1048576"},
      {"/ranks", 0, "'ranks' (0) or 'expert_size' (1) is invalid"},
      {"/steps", -1, "is not an integer from 0 to 2^60"},
      {"/loss_scale/scale", 0, "loss scale (0) is not a positive normal number"},
      {"/files/0/name", "../" + file_name, "malformed"},
      {"/files/0/name", (get_checkpoint_path() / file_name).native(), "malformed"},
      {"/files/0/header_size", huge_value, "malformed"},
      {"/files/1", Json::parse(manifest_text)["files"][0], "malformed"},
      {"/parameters/0/shape", {huge_value, huge_value}, "invalid shape"},
      {"/parameters/0/updates", Json::array(), "malformed"},
      {"/parameters/0/gradient",
       {{"used", {1, 1}}, {"reduced", "sum"}, {"local", false}},
       "malformed"},
      {"/parameters/0/checksum", "1", "hexadecimal"},
      {"/backward_count", -1, "is not an integer from 0 to 2^60"},
      {"/parameters/1/name", "embedding", "twice"}};
  for (const auto& [key, value, reason] : cases) {
    SCOPED_TRACE(key);
    rewrite_manifest([&key = key, &value = value](Json& document) {
      document[Json::json_pointer(key)] = value;
    });
    expect_rejected("manifest.json", reason);
  }
  rewrite_manifest([](Json& document) { document["files"] = Json::array(); });
  expect_rejected("embedding", "incomplete");
  rewrite_manifest([&](Json& document) { document["files"][0]["size"] = huge_value; });
  expect_rejected(file_name, "but it was saved with");
}

TEST_P(CorruptCheckpoint, RejectsMalformedHeaders) {
  const std::string key = "parameter/scale/master/0";
  const auto create_rename_edit = [&](const std::string& new_key) {
    return [=](Json& header) {
      header[new_key] = header[key];
      header.erase(key);
    };
  };
  const std::vector<std::pair<JsonEdit, std::string>> cases = {
      {[&](Json& header) {
         header[key]["shape"] = {1 << 30, 1 << 30, 1 << 30};
       },
       "invalid shape"},
      {[&](Json& header) { header[key]["shape"] = {2}; }, "does not match its data_offsets"},
      {[&](Json& header) { header[key]["dtype"] = "X9"; }, "unknown dtype"},
      {[&](Json& header) { header[key]["dtype"] = "I32"; }, "invalid name, dtype or size"},
      {[&](Json& header) {
         header[key]["data_offsets"] = {0, 4};
       },
       "overlap"},
      {[&](Json& header) { header["__metadata__"].erase("checksums"); }, "has 0 block checksums"},
      {create_rename_edit("parameter/scale/master/-1"), "invalid name, dtype or size"},
      {create_rename_edit("parameter/scale/master/99999999999999999999"),
       "invalid name, dtype or size"}};
  for (const auto& [edit, reason] : cases) {
    Json document = parse_header();
    edit(document);
    rewrite_header(document.dump());
    expect_rejected(file_name, reason);
  }
  Json document = parse_header();
  create_rename_edit("parameter/scale/master/1")(document);
  rewrite_header(document.dump());
  expect_rejected("parameter/scale/master", "element 0 of parameter/scale/master is missing");
}

TEST_P(CorruptCheckpoint, RejectsOversizedInputsWithBoundedMemory) {
  const Bytes initial_peak = get_peak_device_memory();
  std::string large_array = "[";
  for (int i = 0; i < 4'000'000; ++i) large_array += "{},";
  for (const auto& [text, reason] :
       {std::pair(std::string(1'000'000, '['), "nesting depth exceeds"),
        std::pair(large_array + "{}]", "more than 4000000 values")}) {
    write_file("manifest.json", text);
    expect_rejected("manifest.json", reason);
    rewrite_header(text);
    expect_rejected(file_name, reason);
  }
  std::filesystem::resize_file(get_checkpoint_path() / "manifest.json", kGiB.value());
  expect_rejected("manifest.json", "the limit is 64 MiB");

  // An attachment in a sparse file.
  const std::int64_t start = std::ssize(file_contents) - get_header_size(),
                     size = (kGiB * 2).value();
  Json document = parse_header();
  document["own/large"] = {
      {"dtype", "U8"}, {"shape", {size}}, {"data_offsets", {start, start + size}}};
  document["__metadata__"]["checksums"] =
      std::string(16 * ceil_div(start + size, plan::kFileBlockSize.value()), '0');
  rewrite_header(document.dump(), start + size);
  expect_rejected(file_name, "");
  // ASan allocates one shadow byte for every eight bytes, even if they are untouched, and
  // quarantines 256 MiB of freed memory.
  const bool is_asan_enabled = dlsym(RTLD_DEFAULT, "__asan_init") != nullptr;
  EXPECT_LT(get_peak_device_memory() - initial_peak,
            kMiB * 200 + (is_asan_enabled ? Bytes(size / 8) + kMiB * 256 : Bytes()));
}

TEST_P(CorruptCheckpoint, ExportRejectsUnsafePathsDuplicatesAndMissingSources) {
  const auto expect_export_rejected = [&](const JsonEdit& edit, const char* reason) {
    rewrite_manifest([&](Json& document) { edit(document["export"]); });
    EXPECT_THAT([&] { checkpoint::export_model(get_checkpoint_path(), get_directory() / "out"); },
                throws_with_message<CheckpointError>(reason));
    EXPECT_THAT(list_directory(get_directory()), testing::ElementsAre("saved"));
  };
  expect_export_rejected([](Json& layout) { layout["files"]["../config.json"] = "{}"; },
                         "may not write");
  expect_export_rejected([](Json& layout) { layout["files"]["modeling.py"] = ""; },
                         "may not write");
  for (const char* path : {"../a.safetensors", "a/../../a.safetensors", "a//a.safetensors",
                           ".shardline-publish/a.safetensors", "a.py"}) {
    expect_export_rejected([&](Json& layout) { layout["items"][0]["file"] = path; },
                           "may not write");
    expect_export_rejected([&](Json& layout) { layout["attached_files"][path] = "a"; },
                           "may not write");
  }
  expect_export_rejected([&](Json& layout) { layout["files"][get_directory() / "a.json"] = "{}"; },
                         "may not write");
  expect_export_rejected([](Json& layout) { layout["files"]["model.safetensors"] = ""; }, "twice");
  expect_export_rejected([](Json& layout) { layout["attached_files"]["a.json"] = "absent"; },
                         "missing from the checkpoint");
  expect_export_rejected([](Json& layout) { layout["items"][0]["offset"] = 1; },
                         "missing from the checkpoint");
  expect_export_rejected([](Json& layout) { layout["items"][1]["key"] = "embedding"; }, "twice");
}

TEST_P(CorruptCheckpoint, SaveWithInvalidManifestPreservesPreviousCheckpoint) {
  const checkpoint::ExportLayout layout = {.items = {{"key", "embedding", -1, {1}}}};
  EXPECT_THAT([&] { get_engine().save(get_checkpoint_path(), {.layout = layout}); },
              throws_with_message<CheckpointError>("could not be loaded"));
  EXPECT_EQ(checkpoint::inspect_checkpoint(get_checkpoint_path()), manifest_text);
}

}  // namespace
}  // namespace shardline::tests
