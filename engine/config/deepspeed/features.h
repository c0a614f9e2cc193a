#pragma once

#include "engine/config/deepspeed/document.h"

// The DeepSpeed keys that have no native equivalent.
namespace shardline::config::deepspeed {

// Throws ConfigError for the first enabled feature that the engine does not support.
void reject_unsupported_features(Document& document);

// Adds notes that list the unconsumed keys. Throws ConfigError for one that is likely a mistake.
void report_unused_keys(Document& document);

}  // namespace shardline::config::deepspeed
