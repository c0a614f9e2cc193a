#include <algorithm>
#include <cstring>

#include "ops/checksums.h"
#include "ops/cpu/denormals.h"
#include "ops/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/accumulate.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardline::ops::cpu::HWY_NAMESPACE {

// One block's running sum. It stays in the L1 cache, so the kernel makes one pass over memory.
struct alignas(64) AccumulatorBlock {
  float values[kBlockNumel];
};

// block += input * scale, or block = input if kIsFirstInput.
template <bool kIsFirstInput>
HWY_INLINE void add_to_block(ConstTensorView input, float scale, AccumulatorBlock& block) {
  dispatch_dtype(input.dtype, [&]<class Format>(Format) HWY_ATTR {
    using Element = typename Format::Element;
    const auto add_elements = [&](const Element* source) HWY_ATTR {
      for (Elements i = 0; i < kBlockNumel; i += kLaneCount) {
        // The loop switches between inputs too often for the hardware prefetcher to track them all.
        __builtin_prefetch(input.as<Element>() + i + 2 * kBlockNumel);
        Floats total = Format::load(source + i);
        if (!kIsFirstInput) total = Float32::load(block.values + i) + total * splat(scale);
        Float32::store(total, block.values + i);
      }
    };
    if (input.numel == kBlockNumel) return add_elements(input.as<Element>());
    add_elements(PaddedBuffer<Element, kBlockNumel>(input.as<Element>(), input.numel).values);
  });
}

// Stores block / divisor, and leaves the stored values in the block.
HWY_INLINE void store_block(AccumulatorBlock& block, float divisor, TensorView output) {
  dispatch_dtype(output.dtype, [&]<class Format>(Format) HWY_ATTR {
    using Element = typename Format::Element;
    Element padded[kBlockNumel];
    Element* destination = output.numel == kBlockNumel ? output.as<Element>() : padded;
    const bool is_power_of_two = (std::bit_cast<std::uint32_t>(divisor) & 0x7fffff) == 0;
    const Floats inverse = splat(1 / divisor);  // Exact for a power of two, and faster.
    for (Elements i = 0; i < kBlockNumel; i += kLaneCount) {
      Floats total = Float32::load(block.values + i);
      if (divisor != 1) total = is_power_of_two ? total * inverse : total / splat(divisor);
      Float32::store(Format::store(total, destination + i), block.values + i);
    }
    if (destination == padded) std::copy_n(padded, output.numel, output.as<Element>());
  });
}

HWY_INLINE double compute_sum_of_squares(const AccumulatorBlock& block) {
  const hn::ScalableTag<double> f64;
  const hn::Rebind<float, decltype(f64)> f32;
  alignas(64) double partials[kPartialSquareSumCount];
  for (Elements lane = 0; lane < kPartialSquareSumCount; lane += hn::Lanes(f64)) {
    auto sum = hn::Zero(f64);
    for (Elements i = lane; i < kBlockNumel; i += kPartialSquareSumCount) {
      const auto value = hn::PromoteTo(f64, hn::Load(f32, block.values + i));
      sum = hn::MulAdd(value, value, sum);  // The product is exact, so fusing changes nothing.
    }
    hn::Store(sum, f64, partials + lane);
  }
  return reduce_pairwise<kPartialSquareSumCount>(partials);
}

void accumulate(const AccumulateJob& job, Elements begin, Elements end) {
  AccumulatorBlock block;
  for (Elements offset = begin; offset < end; offset += kBlockNumel) {
    const Elements numel = std::min(kBlockNumel, end - offset);
    bool is_first_input = true;
    for (int i = 0; i < job.inputs.input_count; ++i) {
      const ConstTensorView input = {job.inputs[i], job.result.numel, job.inputs.dtype};
      if (input.data == nullptr) continue;
      is_first_input ? add_to_block<true>(input.slice(offset, numel), 1, block)
                     : add_to_block<false>(input.slice(offset, numel), 1, block);
      is_first_input = false;
    }
    if (is_first_input) block = {};
    for (Elements i = 0; job.inputs.scale != 1 && i < kBlockNumel; i += kLaneCount) {
      Float32::store(Float32::load(block.values + i) * splat(job.inputs.scale), block.values + i);
    }

    if (!job.previous.empty()) {
      add_to_block<false>(job.previous.slice(offset, numel), job.previous_scale, block);
    }
    if (job.accumulator != nullptr) {
      store_block(block, 1, view_of({job.accumulator + offset, job.accumulator + offset + numel}));
    }
    store_block(block, job.divisor, job.result.slice(offset, numel));
    if (job.block_square_sums != nullptr) {
      job.block_square_sums[offset / kBlockNumel] = compute_sum_of_squares(block);
    }
  }
}

std::uint64_t compute_checksums(ConstByteSpan chunk) {
  std::uint64_t sum = 0;
  const std::size_t word_count = chunk.size() / 8;
  std::size_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  // Vectorized hash_word(). The compiler does not emit the 32-bit multiplications by itself.
  const hn::ScalableTag<std::uint64_t> u64;
  const hn::Repartition<std::uint32_t, decltype(u64)> u32;
  const hn::Repartition<std::uint8_t, decltype(u64)> u8;
  constexpr std::size_t kWordsPerVector = hn::MaxLanes(u64);
  std::uint64_t lanes[kWordsPerVector];
  for (std::size_t lane = 0; lane < kWordsPerVector; ++lane) {
    lanes[lane] = (lane + 1) * kChecksumKey;
  }
  auto keys = hn::LoadU(u64, lanes);
  auto sums = hn::Zero(u64);
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(chunk.data());
  HWY_UNROLL(4)
  for (; i < word_count / kWordsPerVector * kWordsPerVector; i += kWordsPerVector) {
    auto mixed = hn::Xor(hn::BitCast(u64, hn::LoadU(u8, bytes + i * 8)), keys);
    for (int round = 0; round < 2; ++round) {
      const auto swapped = hn::Shuffle2301(hn::BitCast(u32, mixed));
      mixed = hn::Add(hn::MulEven(hn::BitCast(u32, mixed), swapped), hn::BitCast(u64, swapped));
    }
    sums = hn::Add(sums, mixed);
    keys = hn::Add(keys, hn::Set(u64, kWordsPerVector * kChecksumKey));
  }
  hn::StoreU(sums, u64, lanes);
  for (const std::uint64_t lane : lanes) sum += lane;
#endif
  for (; i < word_count; ++i) {
    std::uint64_t word = 0;
    std::memcpy(&word, chunk.data() + i * 8, 8);
    sum += hash_word(word, i);
  }
  if (chunk.size() % 8 == 0) return sum;
  std::uint64_t tail_word = 0;
  std::memcpy(&tail_word, chunk.data() + word_count * 8, chunk.size() % 8);
  return sum + hash_word(tail_word, word_count);
}

}  // namespace shardline::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardline::ops::cpu {

HWY_EXPORT(accumulate);
HWY_EXPORT(compute_checksums);

void compute_checksums(ConstByteSpan bytes, Bytes chunk_size, std::uint64_t* sums) {
  for (; !bytes.empty(); ++sums) {
    const ConstByteSpan chunk =
        bytes.first(std::min<std::size_t>(chunk_size.value(), bytes.size()));
    *sums = HWY_DYNAMIC_DISPATCH(compute_checksums)(chunk);
    bytes = bytes.subspan(chunk.size());
  }
}

void accumulate(const AccumulateJob& job, Elements begin, Elements end) {
  const FlushDenormalsGuard flush_denormals;
  HWY_DYNAMIC_DISPATCH(accumulate)(job, begin, end);
}

void convert_tensor(ConstTensorView source, TensorView destination) {
  if (source.dtype != destination.dtype) {
    return accumulate({.inputs = {source.dtype, source.data}, .result = destination}, 0,
                      destination.numel);
  }
  std::ranges::copy(source.get_bytes(), destination.data);
}

}  // namespace shardline::ops::cpu
#endif
