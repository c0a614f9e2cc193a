#include <cmath>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "base/blocking_queue.h"
#include "base/bytes.h"
#include "base/scalar.h"

namespace shardline {
namespace {

struct FloatFormat {
  const char* name;
  int fraction_bits;
  int bias;
  float (*to_float)(std::uint16_t);
  std::uint16_t (*from_float)(float);

  int get_infinity_bits() const { return (2 * bias + 1) << fraction_bits; }

  // Decodes `bits` by the definition of the format. Infinity decodes as the next power of two.
  double decode_magnitude(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int implicit_bit = 1 << fraction_bits;
    return std::ldexp(bits % implicit_bit + (exponent > 0 ? implicit_bit : 0),
                      std::max(exponent, 1) - bias - fraction_bits);
  }
};

class ScalarConversion : public testing::TestWithParam<FloatFormat> {};

INSTANTIATE_TEST_SUITE_P(Formats, ScalarConversion,
                         testing::Values(FloatFormat{"bf16", 7, 127, bf16_to_float, float_to_bf16},
                                         FloatFormat{"fp16", 10, 15, fp16_to_float, float_to_fp16}),
                         [](const auto& test) { return test.param.name; });

TEST_P(ScalarConversion, EveryValueWidensExactlyAndRoundTrips) {
  const FloatFormat& format = GetParam();
  for (int bits = 0; bits <= 0xffff; ++bits) {
    const int magnitude = bits & 0x7fff;
    const float value = format.to_float(bits);
    ASSERT_EQ(std::isnan(value), magnitude > format.get_infinity_bits()) << bits;
    if (std::isnan(value)) continue;
    ASSERT_EQ(std::signbit(value), bits != magnitude) << bits;
    ASSERT_EQ(std::abs(value), magnitude == format.get_infinity_bits()
                                   ? INFINITY
                                   : format.decode_magnitude(magnitude));
    ASSERT_EQ(format.from_float(value), bits);
  }
}

TEST_P(ScalarConversion, EveryBoundaryRoundsToNearestEven) {
  const FloatFormat& format = GetParam();
  for (int lower_bits = 0; lower_bits < format.get_infinity_bits(); ++lower_bits) {
    const auto tie = static_cast<float>(
        (format.decode_magnitude(lower_bits) + format.decode_magnitude(lower_bits + 1)) / 2);
    for (const float sign : {1.0F, -1.0F}) {
      const int toward_zero_bits = lower_bits | (sign < 0 ? 0x8000 : 0);
      ASSERT_EQ(format.from_float(sign * std::nextafter(tie, 0.0F)), toward_zero_bits);
      ASSERT_EQ(format.from_float(sign * tie), toward_zero_bits + toward_zero_bits % 2);
      ASSERT_EQ(format.from_float(sign * std::nextafter(tie, INFINITY)), toward_zero_bits + 1);
    }
  }
}

TEST_P(ScalarConversion, HandlesOverflowUnderflowAndNan) {
  const FloatFormat& format = GetParam();
  EXPECT_EQ(format.from_float(std::numeric_limits<float>::max()), format.get_infinity_bits());
  EXPECT_EQ(format.from_float(-std::numeric_limits<float>::denorm_min()), 0x8000);
  for (const std::uint32_t nan : {0x7f800001U, 0x7fc00000U, 0x7fffffffU, 0xff800001U, ~0U}) {
    EXPECT_TRUE(std::isnan(format.to_float(format.from_float(std::bit_cast<float>(nan))))) << nan;
  }
}

TEST(Bytes, ToStringUsesTheLargestUnit) {
  EXPECT_EQ(to_string(Bytes()), "0 B");
  EXPECT_EQ(to_string(Bytes(1023)), "1023 B");
  EXPECT_EQ(to_string(kKiB), "1 KiB");
  EXPECT_EQ(to_string(kMiB * 1536), "1.5 GiB");
  EXPECT_EQ(to_string(kGiB * 1024), "1 TiB");
  EXPECT_EQ(to_string(Bytes(std::int64_t{1} << 62)), "4096 PiB");
}

TEST(Bytes, ToStringRoundsUp) {
  EXPECT_EQ(to_string(kKiB + Bytes(1)), "1.1 KiB");
  EXPECT_EQ(to_string(kGiB + Bytes(1)), "1.1 GiB");
  EXPECT_EQ(to_string(kMiB - Bytes(1)), "1024 KiB");
}

TEST(BlockingQueue, PopsMoveOnlyValuesInFifoOrder) {
  BlockingQueue<std::unique_ptr<int>> queue;
  for (int i = 0; i < 3; ++i) queue.push(std::make_unique<int>(i));
  for (int i = 0; i < 3; ++i) EXPECT_EQ(*queue.try_pop().value_or(std::make_unique<int>(-1)), i);
  EXPECT_FALSE(queue.try_pop());
}

TEST(BlockingQueue, StopRequestUnblocksPopOnlyWhenEmpty) {
  BlockingQueue<int> queue;
  std::stop_source stop_source;
  auto pop_result =
      std::async(std::launch::async, [&] { return queue.pop(stop_source.get_token()); });
  stop_source.request_stop();
  EXPECT_FALSE(pop_result.get());

  queue.push(7);
  EXPECT_EQ(queue.pop(stop_source.get_token()), 7);
  EXPECT_FALSE(queue.pop(stop_source.get_token()));
}

TEST(BlockingQueue, DeliversEachValueOnceWithConcurrentProducersAndConsumers) {
  constexpr int kValueCount = 3000;
  constexpr int kThreadPairCount = 3;
  BlockingQueue<int> queue;
  std::vector<int> received(kValueCount);
  std::vector<std::jthread> threads;
  for (int pair = 0; pair < kThreadPairCount; ++pair) {
    threads.emplace_back([&] {
      for (int i = 0; i < kValueCount / kThreadPairCount; ++i) {
        ++received.at(queue.pop().value_or(-1));
      }
    });
    threads.emplace_back([&, pair] {
      for (int i = pair; i < kValueCount; i += kThreadPairCount) queue.push(i);
    });
  }
  threads.clear();
  EXPECT_EQ(received, std::vector<int>(kValueCount, 1));
}

}  // namespace
}  // namespace shardline
