#include "base/error.h"

#include <system_error>

namespace shardline {

std::string format_errno(int error_number) {
  return fmt::format("{} (errno {})", std::generic_category().message(error_number), error_number);
}

void throw_check_failure(std::string_view condition, std::string_view file, int line) {
  throw Error("{}:{}: check failed: {}. This is a bug in Shardline; please report it.", file, line,
              condition);
}

}  // namespace shardline
