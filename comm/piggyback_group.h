#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "comm/process_group.h"

namespace shardline::comm {

// Metadata that a rank sends to every peer of one collective.
struct CollectiveHeader {
  // A send matches a receive only if both ranks pass the same tag, so the data of one collective is
  // never written to the buffers of a collective with another tag.
  std::uint64_t tag = 0;
  std::array<char, 232> payload{};  // Opaque to the transport.
};

// Returns an error message if `peer_header` is incompatible with `local_header`. `rank` and `peer`
// are global ranks. It must reject unequal tags, whose messages would otherwise time out.
using HeaderVerifier = std::optional<std::string> (*)(int rank,
                                                      const CollectiveHeader& local_header,
                                                      int peer,
                                                      const CollectiveHeader& peer_header);

// A process group that piggybacks a CollectiveHeader on the control message that each collective
// already sends to each peer, so the header costs no additional message or round trip.
// create_subgroup() and get_background_group() must return instances of this class.
class PiggybackProcessGroup : public ProcessGroup {
 public:
  // Like all_to_all(), and also sends `header` to every peer. Calls `verify_header`, unless it is
  // null, on `stream` for the header of each peer, before it waits for any data. An error message
  // from `verify_header` is thrown as CommError, by this collective and by all later ones.
  virtual void all_to_all_with_header(Stream& stream, std::string label,
                                      std::vector<SendRecvBuffers> buffers_by_rank,
                                      const CollectiveHeader& header,
                                      HeaderVerifier verify_header) = 0;

  void all_to_all(Stream& stream, std::string label,
                  std::vector<SendRecvBuffers> buffers_by_rank) final {
    all_to_all_with_header(stream, std::move(label), std::move(buffers_by_rank), {}, nullptr);
  }
};

}  // namespace shardline::comm
