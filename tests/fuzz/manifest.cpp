// Every input either throws CheckpointError or yields a manifest that round-trips through
// serialize(). The parser verifies the checksum last, so inputs with a wrong one reach all fields.
#include "engine/checkpoint/format/manifest.h"

#include "tests/fuzz/target.h"

void fuzz_one_input(std::string_view input) {
  using shardline::checkpoint::Manifest;
  Manifest manifest;
  try {
    manifest = Manifest::parse(input);
  } catch (const shardline::CheckpointError&) {
    return;
  }
  const std::string text = manifest.serialize();
  SHARDLINE_CHECK(Manifest::parse(text).serialize() == text);
}
