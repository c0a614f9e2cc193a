#include <algorithm>
#include <bit>
#include <utility>

#include "ops/cpu/compression.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/quantizer.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/vector_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardline::ops::cpu::HWY_NAMESPACE {

struct Int8 {
  using Element = std::int8_t;
  using I8 = hn::Rebind<Element, F32>;

  static HWY_INLINE Floats load(const Element* source) {
    return hn::ConvertTo(F32(), hn::PromoteTo(I32(), hn::LoadU(I8(), source)));
  }
  static HWY_INLINE void store(Floats values, Element* destination) {
    const Ints codes = as_ints(values + splat(kRoundingBias)) - as_ints(splat(kRoundingBias));
    hn::StoreU(hn::DemoteTo(I8(), codes), I8(), destination);
  }
};

// Calls body(channel, channel_begin, channel_end) for the intersection of each channel with
// [begin, end).
template <class Body>
HWY_INLINE void for_each_channel(ChannelLayout channels, Elements begin, Elements end,
                                 const Body& body) {
  for (Elements channel = channels.get_channel_index(begin); begin < end; ++channel) {
    const Elements channel_end = std::min(channels.get_channel_begin(channel + 1), end);
    body(channel, std::exchange(begin, channel_end), channel_end);
  }
}

// Magnitudes are compared as integers, which preserves their order and makes NaN the largest.
void compute_absmax(const AbsmaxJob job, Elements begin, Elements end) {
  dispatch_dtype(job.values.dtype, [&]<class Format>(Format) HWY_ATTR {
    const auto* values = job.values.as<typename Format::Element>();
    for (Elements channel = begin; channel < end; ++channel) {
      Ints absmax = splat(0);
      const Elements channel_end =
          std::min(job.channels.get_channel_begin(channel + 1), job.values.numel);
      for_each_vector(job.channels.get_channel_begin(channel), channel_end,
                      [&](Elements i, auto lanes) HWY_ATTR {
                        absmax = Max(absmax, And(as_ints(lanes.template load<Format>(values + i)),
                                                 splat(0x7fffffff)));
                      });
      job.absmax[channel] = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(I32(), absmax)));
    }
  });
}

void quantize(const QuantizeJob job, Elements begin, Elements end) {
  dispatch_dtype(job.values.dtype, [&]<class Format>(Format) HWY_ATTR {
    const auto* values = job.values.as<typename Format::Element>();
    const auto quantize_channel = [&](Elements channel, Elements channel_begin,
                                      Elements channel_end) HWY_ATTR {
      const Floats scale = splat(get_inverse_quantization_scale(job.absmax[channel]));
      for_each_vector(
          channel_begin, channel_end, [&, codes = job.codes](Elements i, auto lanes) HWY_ATTR {
            lanes.template store<Int8>(lanes.template load<Format>(values + i) * scale, codes + i);
          });
    };
    for_each_channel(job.channels, begin, end, quantize_channel);
  });
}

void dequantize(const DequantizeJob job, Elements begin, Elements end) {
  constexpr Elements kChunkNumel = 4096;  // A chunk's sums stay in the L1 cache across inputs.
  for (Elements offset = begin; offset < end; offset += kChunkNumel) {
    for (int input_index = 0; input_index < job.input_count; ++input_index) {
      const std::int8_t* codes = job.get_codes(input_index);
      const bool should_divide = input_index > 0 && input_index + 1 == job.input_count;
      const auto accumulate_channel = [&](Elements channel, Elements channel_begin,
                                          Elements channel_end) HWY_ATTR {
        const Floats scale = splat(get_quantization_scale(job.get_absmax(input_index)[channel]));
        for_each_vector(channel_begin, channel_end, [&](Elements i, auto lanes) HWY_ATTR {
          Floats sum = lanes.template load<Int8>(codes + i) * scale;
          if (input_index > 0) sum = lanes.load(job.mean + i) + sum;
          lanes.store(should_divide ? sum / splat(static_cast<float>(job.input_count)) : sum,
                      job.mean + i);
        });
      };
      for_each_channel(job.channels, offset, std::min(offset + kChunkNumel, end),
                       accumulate_channel);
    }
  }
}

}  // namespace shardline::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardline::ops::cpu {

HWY_EXPORT(compute_absmax);
HWY_EXPORT(quantize);
HWY_EXPORT(dequantize);

void run_job(const AbsmaxJob& job, Elements begin, Elements end) {
  HWY_DYNAMIC_DISPATCH(compute_absmax)(job, begin, end);
}
void run_job(const QuantizeJob& job, Elements begin, Elements end) {
  HWY_DYNAMIC_DISPATCH(quantize)(job, begin, end);
}
void run_job(const DequantizeJob& job, Elements begin, Elements end) {
  HWY_DYNAMIC_DISPATCH(dequantize)(job, begin, end);
}

}  // namespace shardline::ops::cpu
#endif
