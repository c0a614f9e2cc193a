#pragma once

#include <nccl.h>

namespace shardline::comm::nccl {

// The NCCL functions, from the libnccl.so.2 that the process has already loaded, or else from the
// system's. All NCCL versions share that soname, so linking one could break a later `import torch`.
struct Library {
  // Throws ConfigError if the library cannot be loaded or is too old.
  Library();

  decltype(&ncclGetErrorString) get_error_string;
  decltype(&ncclGetLastError) get_last_error;
  decltype(&ncclGetUniqueId) get_unique_id;
  decltype(&ncclCommInitRankConfig) comm_init_rank_config;
  decltype(&ncclCommGetAsyncError) comm_get_async_error;
  decltype(&ncclCommCount) comm_count;
  decltype(&ncclCommFinalize) comm_finalize;
  decltype(&ncclCommDestroy) comm_destroy;
  decltype(&ncclCommAbort) comm_abort;
  decltype(&ncclGroupStart) group_start;
  decltype(&ncclGroupEnd) group_end;
  decltype(&ncclSend) send;
  decltype(&ncclRecv) recv;
  decltype(&ncclAllGather) all_gather;
};

}  // namespace shardline::comm::nccl
