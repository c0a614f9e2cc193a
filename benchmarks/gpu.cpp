// The two comparisons of limits.h for a GPU: its kernels against the device memory bandwidth, and a
// step with the state offloaded to RAM against the PCIe bandwidth. scripts/gpu_check.py reads the
// rows that start with "AdamW".
#include <algorithm>
#include <memory>

#include <fmt/core.h>

#include "accelerator/cuda/accelerator.h"
#include "benchmarks/limits.h"
#include "comm/gloo/group.h"
#include "engine/engine.h"
#include "ops/cuda/kernels.h"

namespace shardline::benchmarks {
namespace {

using accelerator::Buffer;
using accelerator::Stream;

constexpr DType kBf16 = DType::kBFloat16;
constexpr Bytes kModelSize = get_size_in_bytes(kParameterCount, kBf16);

// The first GPU, and the memory that a comparison's cases use.
class GpuContext {
 public:
  const std::shared_ptr<accelerator::Accelerator> device = accelerator::cuda::create_accelerator(0);
  const std::unique_ptr<ops::Kernels> kernels = ops::cuda::create_kernels();
  const std::unique_ptr<Stream> stream = device->create_stream("benchmark");

  ByteSpan allocate_pinned(Bytes size) {
    return retain_buffer(device->allocate_pinned(size, kDiskAlignment));
  }

  // The byte 0x3c repeated is a normal value in every dtype.
  ByteSpan allocate_filled(Bytes size) {
    if (size == Bytes()) return {};
    const Buffer source = device->allocate_pinned(size, kDiskAlignment);
    std::ranges::fill(source.get_bytes(), std::byte{0x3c});
    return upload(source);
  }

  template <class T>
  T* allocate_filled(Elements numel) {
    return reinterpret_cast<T*>(allocate_filled(size_of<T>(numel)).data());
  }

  template <class T>
  const T* upload_constant(const T& value) {
    const Buffer source = device->allocate_pinned(size_of<T>(1), kDiskAlignment);
    source.as<T>()[0] = value;
    return reinterpret_cast<const T*>(upload(source).data());
  }

 private:
  ByteSpan retain_buffer(Buffer buffer) {
    return buffers_.emplace_back(std::move(buffer)).get_bytes();
  }

  ByteSpan upload(const Buffer& source) {
    const ByteSpan bytes = retain_buffer(device->allocate(source.size()));
    stream->copy(source.get_bytes(), bytes);
    stream->synchronize();
    return bytes;
  }

  std::vector<Buffer> buffers_;
};

// An untimed pass comes before each timed one, since an idle GPU lowers its clocks.
Case make_timed_case(std::string name, const std::shared_ptr<GpuContext>& gpu,
                     Bytes transferred_bytes,
                     const std::function<void(ops::Kernels&, Stream&)>& enqueue) {
  const auto run_case = [=] {
    enqueue(*gpu->kernels, *gpu->stream);
    gpu->stream->synchronize();
    return transferred_bytes;
  };
  return {std::move(name), run_case, run_case};
}

// Transfers as many bytes as Adam in bf16, so that launch and synchronization overhead is the same
// fraction of both times.
Case make_device_copy_case(const std::shared_ptr<GpuContext>& gpu) {
  const Bytes size(kParameterCount * 13);
  const ByteSpan source = gpu->allocate_filled(size);
  const ByteSpan destination = gpu->allocate_filled(size);
  return make_timed_case("copy, device to device", gpu, size * 2,
                         [=](ops::Kernels&, Stream& stream) { stream.copy(source, destination); });
}

Case make_adam_case(const std::shared_ptr<GpuContext>& gpu, DType dtype) {
  const Bytes weight_size = get_size_in_bytes(kParameterCount, dtype);
  const Bytes master_size = ops::get_master_size(kParameterCount, dtype);
  const ops::AdamJob job = {
      .weight = {gpu->allocate_filled(weight_size).data(), kParameterCount, dtype},
      .gradient = gpu->allocate_filled(weight_size).data(),
      .master = gpu->allocate_filled(master_size).data(),
      .exp_avg = gpu->allocate_filled<float>(kParameterCount),
      .exp_avg_sq = gpu->allocate_filled<float>(kParameterCount),
      .scalars =
          gpu->upload_constant(ops::compute_adam_scalars({1e-4, 0.9, 0.999, 1e-8, 0.01, true}, 10)),
      .grad_norm_result = gpu->upload_constant(ops::GradNormResult{.gradient_scale = 0.5F})};
  return make_timed_case(
      fmt::format("AdamW, {}", to_string(dtype)), gpu,
      weight_size + (weight_size + master_size + size_of<float>(kParameterCount * 2)) * 2,
      [=](ops::Kernels& kernels, Stream& stream) { kernels.apply_adam(stream, {job}); });
}

Case make_accumulate_case(const std::shared_ptr<GpuContext>& gpu) {
  const ops::AccumulateJob job = {
      .inputs = {.dtype = kBf16,
                 .local = gpu->allocate_filled(kModelSize).data(),
                 .local_index = 1,
                 .input_count = 2,
                 .received = gpu->allocate_filled(kModelSize).data(),
                 .stride = kModelSize},
      .divisor = 2,
      .result = {gpu->allocate_filled(kModelSize).data(), kParameterCount, kBf16},
      .block_square_sums = gpu->allocate_filled<double>(kParameterCount / ops::kBlockNumel)};
  return make_timed_case(
      "accumulate 2 ranks with squares, bf16", gpu,
      kModelSize * 3 + size_of<double>(kParameterCount / ops::kBlockNumel),
      [=](ops::Kernels& kernels, Stream& stream) { kernels.accumulate(stream, {job}); });
}

Case make_pack_case(const std::shared_ptr<GpuContext>& gpu) {
  constexpr int kTensorCount = 16;
  const Bytes tensor_size = get_size_in_bytes(kParameterCount / kTensorCount, kBf16);
  const ByteSpan bucket = gpu->allocate_filled(kModelSize);
  std::vector<ops::CopyJob> jobs;
  for (Bytes offset; offset < kModelSize; offset += tensor_size) {
    jobs.push_back(
        {gpu->allocate_filled(tensor_size).data(), subspan(bucket, offset, tensor_size)});
  }
  return make_timed_case(
      fmt::format("pack {} tensors, bf16", kTensorCount), gpu, kModelSize * 2,
      [=](ops::Kernels& kernels, Stream& stream) { kernels.copy(stream, jobs); });
}

// The two copies are sequential, as in a step with gradient clipping.
Case make_pinned_copy_case(const std::shared_ptr<GpuContext>& gpu) {
  const ByteSpan device_bytes = gpu->allocate_filled(kModelSize);
  const ByteSpan host_bytes = gpu->allocate_pinned(kModelSize);
  return make_timed_case("pinned copy, down and then up", gpu, kModelSize * 2,
                         [=](ops::Kernels&, Stream& stream) {
                           stream.copy(device_bytes, host_bytes);
                           stream.copy(host_bytes, device_bytes);
                         });
}

// Gradients are copied to the host during the backward pass, so it is timed too. It has no model
// computation.
Case make_step_case(const std::shared_ptr<GpuContext>& gpu) {
  constexpr int kUnitCount = 16;
  constexpr Elements kUnitNumel = kParameterCount / kUnitCount;
  Model model = {.units = {}};
  for (int unit = 0; unit < kUnitCount; ++unit) {
    model.units.push_back(fmt::format("block.{}", unit));
    model.parameters.push_back({model.units.back(), {kUnitNumel}, kBf16, unit});
  }
  const auto engine = std::make_shared<Engine>(
      model, Config{.max_grad_norm = 1.0, .offload = {.optimizer = Tier::kRam}},
      Resources{.group = comm::create_single_rank_group(), .accelerator = gpu->device});
  const ConstTensorView view = {gpu->allocate_filled(get_size_in_bytes(kUnitNumel, kBf16)).data(),
                                kUnitNumel, kBf16};
  for (int unit = 0; unit < kUnitCount; ++unit) engine->initialize(unit, {&view, 1});

  const auto run_case = [gpu, engine, view] {
    const Stats before = engine->stats();
    for (int parameter = kUnitCount; parameter-- > 0;) engine->add_gradient(parameter, {view, gpu});
    engine->end_backward();
    SHARDLINE_CHECK(!engine->step().skipped());
    engine->synchronize();
    const Stats after = engine->stats();
    return after.to_device + after.from_device - before.to_device - before.from_device;
  };
  return {fmt::format("step, bf16, state in RAM, {} threads", engine->stats().threads), run_case};
}

}  // namespace

Comparison make_memory_comparison() {
  const auto gpu = std::make_shared<GpuContext>();
  return {{make_device_copy_case(gpu)},
          {make_adam_case(gpu, kBf16), make_adam_case(gpu, DType::kFloat16),
           make_adam_case(gpu, DType::kFloat32), make_accumulate_case(gpu), make_pack_case(gpu)}};
}

Comparison make_offload_comparison(const std::filesystem::path& /*directory*/) {
  const auto gpu = std::make_shared<GpuContext>();
  return {{make_pinned_copy_case(gpu)}, {make_step_case(gpu)}};
}

}  // namespace shardline::benchmarks
