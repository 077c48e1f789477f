// Gives the CPU build of torch two "cuda" devices. Their tensors have `is_cuda`, host memory and the CPU's kernels.
//
// It must be loaded before torch first asks whether there is CUDA. `sitecustomize.py` does that, and adds what torch
// has in Python.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <set>

using namespace c10;
using at::Tensor;
using std::optional;

namespace {

constexpr DeviceIndex kDevices = 2;
constexpr size_t kAlignment = 64;
const DispatchKeySet kKeys(DispatchKey::CUDA);

thread_local DeviceIndex this_device = 0;  // As with CUDA, a new thread starts on the first.
optional<at::Generator> generators[kDevices];
std::atomic<int64_t> waits = 0;  // How often the host has read a number from a device.

// Memory

void* allocate_aligned(size_t bytes) {
  return aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
}

struct HostBacked : Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

struct DeviceMemory : HostBacked {
  DataPtr allocate(size_t bytes) override {
    void* block = bytes ? allocate_aligned(bytes) : nullptr;
    return {block, block, free, Device(kCUDA, this_device)};
  }
} device_memory;

// Ordinary memory, with a list of the blocks that count as pinned.
struct PinnedMemory : HostBacked {
  static inline std::mutex lock;
  static inline std::set<const void*> blocks;

  DataPtr allocate(size_t bytes) override {
    void* block = allocate_aligned(bytes);
    std::lock_guard<std::mutex> held(lock);
    blocks.insert(block);
    return {block, block, release, Device(kCPU)};
  }

  static void release(void* block) {
    std::lock_guard<std::mutex> held(lock);
    blocks.erase(block);
    free(block);
  }

  static bool has(const void* block) {
    std::lock_guard<std::mutex> held(lock);
    return blocks.count(block);
  }
} pinned_memory;

REGISTER_ALLOCATOR(kCUDA, &device_memory);

// Devices. Every kernel runs at once, so streams and events have nothing to do here.

struct Devices : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kCUDA, this_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.index() >= 0) this_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

C10_REGISTER_GUARD_IMPL(CUDA, Devices);

// The operators that make, view or copy a tensor, which can't fall back to the CPU

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
}

Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device, optional<bool>,
             optional<MemoryFormat> format) {
  DeviceGuard guard(*device);
  return at::detail::empty_generic(size, &device_memory, kKeys, dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                     optional<Device> device, optional<bool>) {
  DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, kKeys, dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const Storage& storage = tensor.storage();
  size_t bytes = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (bytes > storage.nbytes()) {
    DeviceGuard guard(tensor.device());
    DataPtr larger = device_memory.allocate(bytes);
    if (storage.data()) memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  return tensor;
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TensorImpl* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(storage);
  if (stride.empty()) {
    inner->set_sizes_contiguous(size);
    inner->set_storage_offset(offset);
  } else {
    inner->set_sizes_and_strides(size, stride, offset);
  }
  return tensor;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  copy_from(from, to, non_blocking);
  return to;
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  to.resize_(from.sizes());
  return copy_from(from, to, false);
}

Scalar item(const Tensor& tensor) {
  waits++;
  return on_host(tensor).item();
}

void record_stream(Tensor&, Stream) {}

// Every other operator

// The GPU that a call's tensors are on. As CUDA does, this refuses CPU tensors beside them, but for single numbers.
optional<Device> device_of_call(const OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  const bool is_fused = name.starts_with("aten::_fused_");  // These read their counts of steps on the device.
  optional<Device> device;
  bool has_host_tensor = false;
  auto see = [&](const Tensor& tensor, bool numbers_count) {
    if (!tensor.defined()) return;
    if (tensor.is_cuda()) device = tensor.device();
    else has_host_tensor |= tensor.dim() > 0 || numbers_count;
  };
  for (const IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (argument.isTensor()) see(argument.toTensor(), false);
    if (!argument.isTensorList()) continue;
    for (const Tensor& tensor : argument.toTensorVector()) see(tensor, is_fused);
  }
  TORCH_CHECK(!(device && has_host_tensor), "Expected all tensors to be on the same device, but found cuda and cpu in ",
              name);
  return device;
}

// Runs the CPU's kernel. One that draws numbers does so from the device's own stream.
void fall_back(const OperatorHandle& op, torch::jit::Stack* stack) {
  optional<Device> device = device_of_call(op, stack);
  optional<at::Generator>& own = generators[device ? device->index() : this_device];
  if (!own || !op.hasTag(at::Tag::nondeterministic_seeded)) return at::native::cpu_fallback(op, stack);
  at::Generator host = at::detail::getDefaultCPUGenerator();
  Tensor kept = host.get_state();
  host.set_state(own->get_state());
  at::native::cpu_fallback(op, stack);
  own->set_state(host.get_state());
  host.set_state(kept);
}

}  // namespace

namespace at {

// What torch's C++ asks about CUDA. The registry knows it by this name.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return this_device; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* block) const override { return PinnedMemory::has(block); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

// For Python, as `torch.ops.simulated_gpu`.
TORCH_LIBRARY(simulated_gpu, library) {
  library.def("set_generator", [](int64_t device, at::Generator generator) { generators[device] = generator; });
  library.def("waits", []() -> int64_t { return waits; });
  library.def("exchange_device", [](int64_t device) -> int64_t {
    return Devices().exchangeDevice(Device(kCUDA, std::max<int64_t>(device, -1))).index();
  });
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("copy_", copy);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("record_stream", record_stream);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}
