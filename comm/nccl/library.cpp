#include "comm/nccl/library.h"

#include <dlfcn.h>

#include "base/error.h"

namespace shardline::comm::nccl {

Library::Library() {
  void* const library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);  // It is never unloaded.
  if (library == nullptr) {
    throw ConfigError(
        "Multi-GPU training requires NCCL, which cannot be loaded: {}. Install libnccl2, or add "
        "its directory to LD_LIBRARY_PATH.",
        dlerror());
  }
  const auto load_symbol = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) {
      throw ConfigError("libnccl.so.2 does not export {}. Install a newer NCCL.", name);
    }
  };

  constexpr int kMinVersion = NCCL_VERSION(2, 18, 0);  // The version bundled with torch 2.1.
  decltype(&ncclGetVersion) get_version = nullptr;
  load_symbol(get_version, "ncclGetVersion");
  int version = 0;
  if (get_version(&version) != ncclSuccess || version < kMinVersion) {
    throw ConfigError("The NCCL version is {}, but at least {} is required. Install a newer NCCL.",
                      version, kMinVersion);
  }

  load_symbol(get_error_string, "ncclGetErrorString");
  load_symbol(get_last_error, "ncclGetLastError");
  load_symbol(get_unique_id, "ncclGetUniqueId");
  load_symbol(comm_init_rank_config, "ncclCommInitRankConfig");
  load_symbol(comm_get_async_error, "ncclCommGetAsyncError");
  load_symbol(comm_count, "ncclCommCount");
  load_symbol(comm_finalize, "ncclCommFinalize");
  load_symbol(comm_destroy, "ncclCommDestroy");
  load_symbol(comm_abort, "ncclCommAbort");
  load_symbol(group_start, "ncclGroupStart");
  load_symbol(group_end, "ncclGroupEnd");
  load_symbol(send, "ncclSend");
  load_symbol(recv, "ncclRecv");
  load_symbol(all_gather, "ncclAllGather");
}

}  // namespace shardline::comm::nccl
