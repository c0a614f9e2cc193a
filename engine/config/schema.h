#pragma once

#include <vector>

#include "engine/config/config.h"
#include "engine/config/key.h"

// The syntax and constraints of every key. Parsing, validation and serialization use these lists.
namespace shardline::config {

// Return the keys bound to the fields of the argument. The first key of a section is the one that a
// scalar, as in `zero: 3`, most likely refers to.
std::vector<Key> bind_keys(Config& config);
std::vector<Key> bind_keys(Hyperparameters& values);

}  // namespace shardline::config
