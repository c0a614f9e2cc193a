#pragma once

#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/format/json.h"

// The "export" field of a manifest.
namespace shardline::checkpoint {

Json serialize_layout(const ExportLayout& layout);
// Accepts the field of every format version. Call it inside with_parsed_json().
ExportLayout parse_layout(const Json& field);

}  // namespace shardline::checkpoint
