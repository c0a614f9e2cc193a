#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace shardline {

// A number of tensor elements, or an element index.
using Elements = std::int64_t;

// The half-open element range [offset, offset + numel).
struct Range {
  Elements offset = 0;
  Elements numel = 0;

  Elements end() const { return offset + numel; }
};

// A size or an offset in bytes. It is a distinct type so that an element count cannot be passed as
// a byte count. Arithmetic does not check for overflow, and division truncates.
class Bytes {
 public:
  constexpr Bytes() = default;
  constexpr explicit Bytes(std::int64_t value) : value_(value) {}

  constexpr std::int64_t value() const { return value_; }

  friend constexpr auto operator<=>(Bytes, Bytes) = default;
  friend constexpr Bytes operator+(Bytes a, Bytes b) { return Bytes(a.value_ + b.value_); }
  friend constexpr Bytes operator-(Bytes a, Bytes b) { return Bytes(a.value_ - b.value_); }
  friend constexpr Bytes operator*(Bytes a, std::int64_t n) { return Bytes(a.value_ * n); }
  friend constexpr Bytes operator/(Bytes a, std::int64_t n) { return Bytes(a.value_ / n); }
  friend constexpr std::int64_t operator/(Bytes a, Bytes b) { return a.value_ / b.value_; }
  constexpr Bytes& operator+=(Bytes other) { return *this = *this + other; }

 private:
  std::int64_t value_ = 0;
};

inline constexpr Bytes kKiB(1 << 10);
inline constexpr Bytes kMiB(1 << 20);
inline constexpr Bytes kGiB(1 << 30);

// The alignment that direct I/O requires of addresses, file offsets and lengths.
inline constexpr Bytes kDiskAlignment = kKiB * 4;

// Returns the size of an array of `count` objects of type T.
template <class T>
constexpr Bytes size_of(std::int64_t count = 1) {
  return Bytes(count * static_cast<std::int64_t>(sizeof(T)));
}

// Non-owning views of host or device memory.
using ByteSpan = std::span<std::byte>;
using ConstByteSpan = std::span<const std::byte>;

// Returns value / divisor, rounded up. Requires value >= 0 and divisor > 0.
constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// Rounds `value` up to a multiple of `multiple`. Requires value >= 0 and multiple > 0.
constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

constexpr Bytes round_up(Bytes value, Bytes multiple) {
  return Bytes(round_up(value.value(), multiple.value()));
}

// Returns a non-owning view of the `size` bytes at `data`.
template <class Byte>
constexpr std::span<Byte> make_span(Byte* data, Bytes size) {
  return {data, static_cast<std::size_t>(size.value())};
}

// Returns the range [offset, offset + size) of `bytes`. The bounds are not checked.
template <class Byte>
constexpr std::span<Byte> subspan(std::span<Byte> bytes, Bytes offset, Bytes size) {
  return bytes.subspan(offset.value(), size.value());
}

// Formats `size` for messages: "512 B", "1.5 GiB". Rounds up to one decimal, so a reported minimum
// size is always sufficient.
std::string to_string(Bytes size);

}  // namespace shardline
