// A rank's state or an export that is split into several files, as happens with large models.
#include "engine/checkpoint/export/exporter.h"
#include "engine/checkpoint/export/transaction.h"
#include "engine/checkpoint/format/json.h"
#include "tests/cpp/checkpoint/fixture.h"

namespace shardline::tests {
namespace {

using testing::ElementsAre;

class MultipleFiles : public CheckpointTest {};

INSTANTIATE_TEST_SUITE_P(On, MultipleFiles, testing::Values("cpu"));

TEST_P(MultipleFiles, RestoresTensorsBeyondPerFileLimit) {
  std::vector<std::int32_t> numbers(50'001);
  checkpoint::SaveOptions options;
  for (std::int32_t& number : numbers) {
    number = static_cast<std::int32_t>(options.attachments.size());
    options.attachments.push_back(
        {std::to_string(number), "I32", {1}, std::as_bytes(std::span(&number, 1))});
  }
  run_with_trainers(
      1, make_stepless_workload(DType::kBFloat16), make_config(2, Tier::kRam),
      [&](Trainer& trainer) {
        run_steps(trainer, 0, 1);
        trainer.get_engine().save(get_checkpoint_path(), options);
        ASSERT_EQ(checkpoint::Manifest::read(get_checkpoint_path()).files.size(), 2);
        const TrainingResult expected = trainer.run();
        run_steps(trainer, 1, 2);

        const checkpoint::LoadReport report = trainer.get_engine().load(get_checkpoint_path());
        EXPECT_TRUE(trainer.run() == expected);
        ASSERT_EQ(report.attachments.size(), numbers.size());
        for (const checkpoint::Attachment& attachment : report.attachments) {
          ASSERT_TRUE(std::ranges::equal(attachment.bytes,
                                         options.attachments[std::stoi(attachment.name)].bytes));
        }
      });
}

TEST_P(MultipleFiles, ExportIsShardedIndexedAndFullyReplaced) {
  const Workload workload = make_stepless_workload(DType::kBFloat16);
  std::vector<Values> masters;
  run_with_trainers(1, workload, make_config(2, Tier::kRam), [&](Trainer& trainer) {
    run_steps(trainer, 0, 3);
    trainer.get_engine().save(get_checkpoint_path());
    masters = trainer.run().masters;
  });

  const Path output_directory = get_directory() / "out";
  const checkpoint::StandaloneStaging staging;
  checkpoint::Exporter exporter(get_checkpoint_path(), output_directory,
                                {.dtype = DType::kFloat32, .max_file_size = kKiB * 8});
  {
    checkpoint::ExportTransaction transaction(output_directory);
    for (const int rank : {0, 1}) {
      exporter.write(rank, 2, staging.read_staging, staging.write_staging, {});
    }
    transaction.publish();
  }
  ASSERT_GT(list_directory(output_directory).size(), 3);

  const auto index = checkpoint::Json::parse(
      read_file_contents(output_directory / "model.safetensors.index.json"));
  auto master = masters.begin();
  for (const Parameter& parameter : workload.model.parameters) {
    const std::string& name = parameter.name;
    const std::string file =
        read_file_contents(output_directory / index.at("weight_map").at(name).get<std::string>());
    EXPECT_NE(file.find(fmt::format("\"{}\"", name)), std::string::npos) << name;
    if (!parameter.group) continue;
    const ConstByteSpan bytes = std::as_bytes(std::span(*master++));
    EXPECT_NE(file.find(reinterpret_cast<const char*>(bytes.data()), 0, bytes.size()),
              std::string::npos)
        << name;
  }

  checkpoint::export_model(get_checkpoint_path(), output_directory);
  EXPECT_THAT(list_directory(output_directory),
              ElementsAre("model.safetensors", "model.safetensors.index.json"));
}

}  // namespace
}  // namespace shardline::tests
