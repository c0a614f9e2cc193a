// Linked instead of the simulator, so that a test executable uses the physical GPUs, if any.
#include "tests/cpp/support/devices.h"

const char* const shardline::tests::kGpuName = "cuda";
