// A `cuda` device for a CPU build of PyTorch. Its tensors live in host memory, and each operator
// runs the CPU's kernel. It must be loaded before `import torch`; README.md describes the whole.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <set>

using namespace c10;

namespace {

constexpr DeviceIndex kDevices = 8;
thread_local DeviceIndex selected_device = 0;
bool warn_on_sync = false;

// ---- Memory: host allocations, counted for as long as a device tensor holds them ----

std::mutex memory_mutex;
int64_t allocated_bytes = 0, peak_bytes = 0;

void count(int64_t bytes) {
  std::lock_guard lock(memory_mutex);
  allocated_bytes += bytes;
  peak_bytes = std::max(peak_bytes, allocated_bytes);
}

struct Block {
  DataPtr host;
  int64_t bytes;
};

void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  count(-block->bytes);
  delete block;
}

DataPtr counted(DataPtr host, int64_t bytes, Device device) {
  count(bytes);
  void* data = host.get();
  return {data, new Block{std::move(host), bytes}, &free_block, device};
}

struct DeviceAllocator final : Allocator {
  DataPtr allocate(size_t bytes) override {
    return counted(GetCPUAllocator()->allocate(bytes), bytes, {kCUDA, selected_device});
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
} device_allocator;

// ---- Streams and events: there is one stream, and it is always done ----

struct EmulatedGuard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device getDevice() const override { return {kCUDA, selected_device}; }
  void setDevice(Device device) const override { selected_device = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {kCUDA, std::exchange(selected_device, device.index())};
  }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, const DeviceIndex) const noexcept override {}
};

// ---- Operators ----

struct TensorInternals : TensorImpl {
  static void set_device(TensorImpl* tensor, Device device) {
    tensor->*(&TensorInternals::device_opt_) = device;
  }
};

// Make `tensor` belong to `device` without moving it. Memory that a CPU kernel has just allocated
// is counted from here on, so the kernel's own temporaries are not.
void relabel(const at::Tensor& tensor, Device device) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->_change_backend_component_keys(device);
  TensorInternals::set_device(impl, device);
  if (!impl->has_storage()) return;
  auto* storage = impl->unsafe_storage().unsafeGetStorageImpl();
  DataPtr& data = storage->_mutable_data_ptr_no_checks();
  if (device.is_cuda() && data.get_deleter() != &free_block) {
    data = counted(std::move(data), storage->nbytes(), device);
  }
  data.unsafe_set_device(device);
  if (storage->allocator()) {
    storage->set_allocator(device.is_cuda() ? &device_allocator : GetCPUAllocator());
  }
}

void collect_tensors(const IValue& value, std::vector<at::Tensor>& found) {
  if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
  if (value.isList()) {
    for (const auto& item : value.toListRef()) collect_tensors(item, found);
  }
}

bool takes_indices(const std::string& name) {
  return name == "aten::index" || name.starts_with("aten::index_put") ||
         name == "aten::_index_put_impl_";
}

// How often CUDA's kernel makes the host wait: for a value, for an output size that depends on
// values, or for a blocking copy.
int host_syncs(const std::string& name, ArrayRef<IValue> arguments, bool has_host_tensor) {
  static const std::set<std::string> reads_back = {
      "aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select",
      "aten::_unique2", "aten::unique_consecutive", "aten::unique_dim"};
  if (reads_back.contains(name)) return 1;
  if (name == "aten::bincount") return 2;
  if (name == "aten::repeat_interleave") return arguments.back().isNone();
  if (name == "aten::copy_") return has_host_tensor && !arguments.back().toBool();
  if (!takes_indices(name)) return 0;
  std::vector<at::Tensor> indices;
  collect_tensors(arguments[1], indices);
  return std::ranges::count_if(indices, [&](const at::Tensor& index) {
    const bool calls_nonzero = name == "aten::index";  // which is then counted by itself
    return (index.scalar_type() == kBool && !calls_nonzero) ||
           (index.is_cpu() && index.dim() > 0);
  });
}

// Relabel the arguments as CPU tensors, run the CPU's kernel, and relabel them and the results.
void run_on_host(const OperatorHandle& op, Stack* stack) {
  const auto& name = op.schema().name();
  const size_t first = stack->size() - op.schema().arguments().size();
  const bool is_copy = name == "aten::copy_";
  std::vector<at::Tensor> tensors;
  std::optional<Device> device;
  for (size_t i = first; i < stack->size(); i++) {
    IValue& argument = (*stack)[i];
    collect_tensors(argument, tensors);
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      const Device asked = argument.toDevice();
      device = asked.has_index() ? asked : Device(kCUDA, selected_device);
      argument = Device(kCPU);
    }
  }

  std::vector<std::pair<at::Tensor, Device>> on_device;
  bool has_host_tensor = false;  // CUDA's kernels accept a scalar that is on the host
  for (const auto& tensor : tensors) {
    if (!tensor.is_cuda()) {
      has_host_tensor |= is_copy || tensor.dim() > 0;
      continue;
    }
    TORCH_CHECK(is_copy || !device || *device == tensor.device(), name,
                ": Expected all tensors to be on the same device, but found ", *device, " and ",
                tensor.device());
    device = tensor.device();
    on_device.emplace_back(tensor, *device);
  }
  TORCH_CHECK(!has_host_tensor || is_copy || (takes_indices(name) && tensors[0].is_cuda()), name,
              ": Expected all tensors to be on the same device, but found cuda and cpu");
  const auto arguments = ArrayRef<IValue>(*stack).slice(first);
  for (int n = warn_on_sync ? host_syncs(name, arguments, has_host_tensor) : 0; n > 0; n--) {
    TORCH_WARN("called a synchronizing CUDA operation: ", name);
  }

  for (const auto& [tensor, _] : on_device) relabel(tensor, kCPU);
  const auto restore = [&] {
    for (const auto& [tensor, original] : on_device) relabel(tensor, original);
  };
  try {
    impl::ExcludeDispatchKeyGuard guard(autograd_dispatch_keyset_with_ADInplaceOrView |
                                        autocast_dispatch_keyset);
    op.callBoxed(stack);
  } catch (...) {
    restore();
    throw;
  }
  restore();
  std::vector<at::Tensor> results;
  for (size_t i = first; i < stack->size() && !is_copy; i++) collect_tensors((*stack)[i], results);
  for (const auto& result : results) {
    relabel(result, device.value_or(Device(kCUDA, selected_device)));
  }
}

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, EmulatedGuard);
REGISTER_ALLOCATOR(kCUDA, &device_allocator)

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool isPinnedPtr(const void*) const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return selected_device; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

// These have a kernel for every device, which the fallback doesn't replace and which can't run here.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

// ---- What the Python half calls, through ctypes ----

extern "C" {
int emulator_device() { return selected_device; }
void emulator_set_device(int index) { selected_device = index; }
void emulator_warn_on_sync(bool enabled) { warn_on_sync = enabled; }
int64_t emulator_allocated_bytes() { return allocated_bytes; }
int64_t emulator_peak_bytes() { return peak_bytes; }
void emulator_reset_peak() { peak_bytes = allocated_bytes; }
void emulator_resize_storage(StorageImpl* storage, int64_t bytes) {
  DataPtr resized = device_allocator.allocate(bytes);
  const size_t kept = std::min<size_t>(bytes, storage->nbytes());
  if (kept) std::memcpy(resized.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(bytes);
}
}
