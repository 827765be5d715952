// A device of the type `cuda` for a torch that is built without CUDA. Its memory is the host's, and its kernels are
// those of the CPU. It fills the places that libtorch_cuda would, so autograd, DDP, autocast and serialization take
// their branches for GPUs. All streams of a process are one queue.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <fcntl.h>
#include <pthread.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>
#include <unistd.h>

#include <deque>
#include <random>
#include <set>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::IValue;
using c10::kCPU;
using c10::kCUDA;
using c10::OperatorHandle;
using c10::Storage;
using c10::Stream;
using Stack = std::vector<IValue>;
using Lock = std::lock_guard<std::recursive_mutex>;

constexpr int MOST_DEVICES = 16;

struct Copy {
  int64_t number;
  Tensor target, values;
};

struct Launch {
  OperatorHandle op;
  Stack arguments, results;
};

struct Machine {
  std::recursive_mutex mutex;
  int devices = 0;
  int64_t capacity = 0, live[MOST_DEVICES] = {}, peak[MOST_DEVICES] = {};
  int shared[MOST_DEVICES] = {};  // descriptors
  std::set<int64_t> locked[MOST_DEVICES];
  bool broken[MOST_DEVICES] = {};  // by an ECC error, so that it refuses every new context
  int64_t waits = 0, queued = 0, done = 0;
  std::deque<Copy> copies;
  std::map<const char*, size_t> pinned;
  std::vector<at::Generator> generators;
  std::string error;  // as in CUDA, it stays until the process ends
  std::atomic<bool> started = false, forked = false, hangs = false, noisy = false, capturing = false;
  std::vector<std::vector<Launch>> graphs;
  std::unordered_map<c10::StorageImpl*, std::pair<Storage, std::string>> before_capture;
};

// Never destroyed: tensors outlive static objects.
Machine& machine = *new Machine;
thread_local DeviceIndex current = 0;
thread_local c10::StreamId streams[MOST_DEVICES] = {};

[[noreturn]] void cuda_error(const std::string& text) {
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, 999, "CUDA error: " + text + "\n"
      "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
      "incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1");
}

void check() {
  if (machine.forked) cuda_error("initialization error");
  if (!machine.error.empty()) cuda_error(machine.error);
}

// ---- Waiting for the device

void run_until(int64_t number) {
  Lock lock(machine.mutex);
  c10::InferenceMode may_write_to_any;
  for (auto& copies = machine.copies; !copies.empty() && copies.front().number <= number; copies.pop_front())
    copies.front().target.copy_(copies.front().values);
  machine.done = std::max(machine.done, number);
}

void wait_until(int64_t number) {
  check();
  if (machine.capturing) cuda_error("operation not permitted when stream is capturing");
  while (machine.hangs) usleep(100000);
  Lock lock(machine.mutex);
  machine.waits++;
  run_until(number);
}

void wait_for_all() { wait_until(machine.queued); }

struct Event {
  int64_t number;
  bool was_asked, is_captured;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return machine.devices; }
  Device getDevice() const override { return Device(kCUDA, current); }
  void uncheckedSetDevice(Device device) const noexcept override { current = std::max<DeviceIndex>(device.index(), 0); }
  void setDevice(Device device) const override {
    if (device.index() >= machine.devices) cuda_error("invalid device ordinal");
    if (device.has_index()) current = device.index();
    if (machine.broken[current]) cuda_error("uncorrectable ECC error encountered");
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  Device whole(Device device) const { return device.has_index() ? device : getDevice(); }
  Stream getStream(Device device) const override { return Stream(Stream::UNSAFE, whole(device), streams[whole(device).index()]); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, whole(device)); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> made = 0;
    return Stream(Stream::UNSAFE, whole(device), ++made);
  }
  Stream exchangeStream(Stream stream) const override {
    auto before = getStream(stream.device());
    streams[stream.device_index()] = stream.id();
    return before;
  }
  bool isStreamCapturing(const Stream&) const override { return machine.capturing; }
  bool queryStream(const Stream&) const override {
    check();
    if (!machine.hangs) run_until(machine.queued);
    return !machine.hangs;
  }
  void synchronizeStream(const Stream&) const override { wait_for_all(); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_all(); }

  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    Lock lock(machine.mutex);
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {++machine.queued, false, machine.capturing};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void*, const Stream&) const override {}
  // The device is behind the host: it reaches an event only once that has been asked for in vain.
  bool queryEvent(void* handle) const override {
    auto* event = static_cast<Event*>(handle);
    if (!event) return true;
    check();
    if (event->is_captured) cuda_error("operation not permitted on an event last recorded in a capturing stream");
    if (machine.capturing) cuda_error("operation not permitted when stream is capturing");
    if (std::exchange(event->was_asked, true) && !machine.hangs) run_until(event->number);
    return event->number <= machine.done;
  }
  void synchronizeEvent(void* handle) const override {
    auto* event = static_cast<Event*>(handle);
    if (event && event->number > machine.done) wait_until(event->number);
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
};

// ---- Memory

struct Block {
  void* data;
  size_t size;
  DeviceIndex device;
  std::vector<int64_t> mibs;
};

// Processes share a GPU by locking a byte of its file for each whole MiB of a block. The locks end with the process.
bool lock_mib(DeviceIndex device, int64_t mib, short how) {
  flock range{.l_type = how, .l_whence = SEEK_SET, .l_start = mib, .l_len = 1};
  if (fcntl(machine.shared[device], F_SETLK, &range)) return false;
  how == F_UNLCK ? void(machine.locked[device].erase(mib)) : void(machine.locked[device].insert(mib));
  return true;
}

bool take_mibs(DeviceIndex device, size_t count, std::vector<int64_t>& taken) {
  if (!machine.shared[device]) return true;
  for (int64_t mib = 0; mib < machine.capacity >> 20 && taken.size() < count; mib++)
    if (!machine.locked[device].count(mib) && lock_mib(device, mib, F_WRLCK)) taken.push_back(mib);
  if (taken.size() < count)
    for (auto mib : taken) lock_mib(device, mib, F_UNLCK);
  return taken.size() == count;
}

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    check();
    Lock lock(machine.mutex);
    std::vector<int64_t> mibs;
    TORCH_CHECK_WITH(OutOfMemoryError,
        machine.live[current] + int64_t(size) <= machine.capacity && take_mibs(current, size >> 20, mibs),
        "CUDA out of memory. Tried to allocate ", size >> 20, " MiB. GPU ", int(current), " has a total capacity of ",
        machine.capacity >> 20, " MiB of which ", (machine.capacity - machine.live[current]) >> 20, " MiB is free.");
    machine.peak[current] = std::max(machine.peak[current], machine.live[current] += size);
    auto* block = new Block{c10::alloc_cpu(size), size, current, mibs};
    return {block->data, block, release, Device(kCUDA, current)};
  }
  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    Lock lock(machine.mutex);
    machine.live[block->device] -= block->size;
    for (auto mib : block->mibs) lock_mib(block->device, mib, F_UNLCK);
    c10::free_cpu(block->data);
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool initialized() override { return machine.started; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex device) override { machine.peak[device] = machine.live[device]; }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    return {machine.capacity - machine.live[device], machine.capacity};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* each : {&stats.allocated_bytes[0], &stats.reserved_bytes[0]}) {
      each->current = machine.live[device];
      each->peak = machine.peak[device];
    }
    return stats;
  }
};

void pin(int64_t address, int64_t size) {
  Lock lock(machine.mutex);
  if (size) machine.pinned[reinterpret_cast<const char*>(address)] = size;
  else machine.pinned.erase(reinterpret_cast<const char*>(address));
}

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    check();
    void* data = c10::alloc_cpu(size);
    pin(reinterpret_cast<int64_t>(data), size);
    return {data, data, [](void* data) { pin(reinterpret_cast<int64_t>(data), 0), c10::free_cpu(data); }, kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

DeviceMemory& device_memory = *new DeviceMemory;
PinnedMemory& pinned_memory = *new PinnedMemory;

// ---- Generators. As on a GPU, their state is a seed and an offset.

struct Generator final : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};
  explicit Generator(DeviceIndex device) : GeneratorImpl(Device(kCUDA, device), c10::DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  uint64_t current_seed() const override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t seed() override { return set_current_seed(std::random_device()()), state[0]; }
  void set_state(const c10::TensorImpl& given) override {
    at::detail::check_rng_state(given);
    TORCH_CHECK(given.numel() == sizeof state, "RNG state is wrong size");
    memcpy(state, given.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({int64_t(sizeof state)}, c10::kByte);
    memcpy(bytes.data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    memcpy(copy->state, state, sizeof state);
    return copy;
  }
};

// The CPU's kernels draw from the CPU's generator, which is put back afterwards.
struct Drawing {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  Tensor before = host.get_state();
  explicit Drawing(at::Generator source) {
    host.set_current_seed(std::mt19937_64(source.current_seed() * 0x9E3779B97F4A7C15 + source.get_offset())());
    source.set_offset(source.get_offset() + 4);
  }
  ~Drawing() { host.set_state(before); }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return machine.devices > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return machine.started; }
  DeviceIndex deviceCount() const override { return machine.devices; }
  int getNumGPUs() const override { return machine.devices; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  void deviceSynchronize(DeviceIndex) const override { wait_for_all(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  at::Generator getNewGenerator(DeviceIndex device) const override { return at::make_generator<Generator>(device); }
  const at::Generator& getDefaultGenerator(DeviceIndex device) const override {
    return machine.generators.at(device < 0 ? current : device);
  }
  bool isPinnedPtr(const void* data) const override {
    Lock lock(machine.mutex);
    auto after = machine.pinned.upper_bound(static_cast<const char*>(data));
    return after != machine.pinned.begin() && data < std::prev(after)->first + std::prev(after)->second;
  }
};

struct DdpTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return {}; }
};

// ---- Kernels

Tensor laid_over(Storage storage, const Tensor& like) {
  auto key = storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU;
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

Storage seen_from_host(const Storage& storage) {
  auto release = [](void* held) { delete static_cast<Storage*>(held); };
  c10::DataPtr data(storage.mutable_data(), new Storage(storage), release, kCPU);
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(data), c10::GetDefaultCPUAllocator(), true);
}

Tensor on_host(const Tensor& tensor) {
  return tensor.is_cuda() ? laid_over(seen_from_host(tensor.storage()), tensor) : tensor;
}

void resize(const Storage& storage, size_t size) {
  c10::DeviceGuard guard(storage.device());
  auto data = device_memory.allocate(size);
  memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

IValue with_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); index++) list.set(index, with_tensors(list.get(index), change));
  return list;
}

Stack with_tensors(const Stack& stack, const std::function<Tensor(const Tensor&)>& change) {
  Stack changed;
  for (auto& value : stack) changed.push_back(with_tensors(value, change));
  return changed;
}

bool is_among(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), std::string_view(name).substr(strlen("aten::"))) != names.end();
}

Device common_device(const std::string& name, const Stack& stack) {
  std::optional<Device> found;
  bool takes_any = is_among(name, {"copy_", "index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"});
  with_tensors(stack, [&](const Tensor& tensor) {
    if (tensor.is_cpu() && (takes_any || tensor.dim() == 0)) return tensor;
    TORCH_CHECK(takes_any || !found || *found == tensor.device(), "Expected all tensors to be on the same device, but "
        "found at least two devices, ", *found, " and ", tensor.device(), "! (in ", name, ")");
    found = found.value_or(tensor.device());
    return tensor;
  });
  for (auto& value : stack)
    if (value.isDevice()) found = value.toDevice();
  return found && found->is_cuda() ? Guard().whole(*found) : Device(kCUDA, current);
}

// Atomic additions differ from launch to launch, and an algorithm that a benchmark chose from process to process.
double rounding_error(const std::string& name) {
  static std::mt19937 chance{std::random_device()()};
  static double of_process = (chance() % 1000) * 1e-7;
  auto& flags = at::globalContext();
  if (name == "aten::_convolution" && flags.benchmarkCuDNN()) return of_process;
  bool is_fixed = flags.deterministicAlgorithms() && !flags.deterministicAlgorithmsWarnOnly();
  return is_fixed ? 0 : (chance() % 8) * 1e-7;
}

void call_cpu_kernel(const OperatorHandle& op, Stack& stack) {
  auto& name = op.schema().name();
  auto call = [&] { op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack); };
  if (!is_among(name, {"mm", "addmm", "bmm", "_convolution", "convolution_backward"}) || op.schema().is_mutable())
    return call();
  // Products of 16-bit numbers are summed in 32 bits, as tensor cores do. It is also many times quicker.
  auto dtype = stack[0].toTensor().scalar_type();
  bool is_short = c10::isReducedFloatingType(dtype);
  if (is_short) stack = with_tensors(stack, [](const Tensor& each) { return each.to(c10::kFloat); });
  call();
  double error = machine.noisy ? rounding_error(name) : 0;
  stack = with_tensors(stack, [&](const Tensor& each) { return (error ? each.mul(1 + error) : each).to(dtype); });
}

void run(const OperatorHandle& op, Stack& stack) {
  auto& name = op.schema().name();
  c10::DeviceGuard guard(common_device(name, stack));
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (is_among(name, {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2"})) wait_for_all();
  if (is_among(name, {"nll_loss2d_forward"}) && stack[3].toInt() != at::Reduction::None)
    at::globalContext().alertNotDeterministic("nll_loss2d_forward_out_cuda_template");

  std::vector<std::pair<Storage, Storage>> storages;  // the device's, and the same as the host sees it
  std::vector<std::pair<Tensor, Tensor>> tensors;
  Stack hosts = with_tensors(stack, [&](const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (auto& [ours, seen] : tensors)
      if (ours.is_same(tensor)) return seen;
    auto known = std::find_if(storages.begin(), storages.end(), [&](auto& pair) { return pair.first.is_alias_of(tensor.storage()); });
    auto& pair = known != storages.end() ? *known : storages.emplace_back(tensor.storage(), seen_from_host(tensor.storage()));
    return tensors.emplace_back(tensor, laid_over(pair.second, tensor)).second;
  });
  at::Generator generator = machine.generators.at(current);
  for (auto& value : hosts) {
    if (value.isDevice()) value = Device(kCPU);
    if (value.isGenerator()) generator = std::exchange(value, IValue()).toGenerator();
  }
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  try {
    std::optional<Drawing> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
    call_cpu_kernel(op, hosts);
  } catch (const c10::IndexError& error) {
    if (!strstr(error.what_without_backtrace(), "out of")  || strstr(error.what_without_backtrace(), "Dimension")) throw;
    cuda_error(machine.error = "device-side assert triggered");
  }

  auto take_bytes = [](const Storage& ours, const Storage& seen) {
    if (ours.data() == seen.data()) return;
    resize(ours, seen.nbytes());
    memcpy(ours.mutable_data(), seen.data(), seen.nbytes());
  };
  for (auto& [ours, seen] : storages) take_bytes(ours, seen);
  for (auto& [ours, seen] : tensors)
    if (ours.sizes() != seen.sizes() || ours.strides() != seen.strides())
      ours.unsafeGetTensorImpl()->set_sizes_and_strides(seen.sizes(), seen.strides(), seen.storage_offset());
  stack = with_tensors(hosts, [&](const Tensor& result) {
    for (auto& [ours, seen] : tensors)
      if (seen.is_same(result)) return ours;
    for (auto& [ours, seen] : storages)
      if (seen.is_alias_of(result.storage())) return laid_over(ours, result);
    Storage ours(Storage::use_byte_size_t(), 0, &device_memory, true);
    take_bytes(ours, result.storage());
    return laid_over(ours, result);
  });
}

// A graph replays on the memory that it captured. What ran during the capture is undone at its end.
void launch(const OperatorHandle& op, Stack& stack) {
  check();
  if (!machine.capturing) return run(op, stack);
  auto fixed = [](const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    auto& storage = tensor.storage();
    machine.before_capture.try_emplace(
        storage.unsafeGetStorageImpl(), storage, std::string(static_cast<const char*>(storage.data()), storage.nbytes()));
    return laid_over(storage, tensor);
  };
  Stack arguments = with_tensors(stack, fixed);
  run(op, stack);
  machine.graphs.back().push_back({op, arguments, with_tensors(stack, fixed)});
}

void replay(int64_t graph) {
  check();
  c10::InferenceMode may_write_to_any;
  for (auto& [op, arguments, results] : machine.graphs.at(graph)) {
    Stack stack = arguments;
    run(op, stack);
    for (size_t index = 0; index < results.size(); index++)
      if (results[index].isTensor() && results[index].toTensor().defined() && !op.schema().returns()[index].alias_info())
        on_host(results[index].toTensor()).copy_(on_host(stack[index].toTensor()));
  }
}

int64_t capture(bool begins) {
  if (begins) machine.graphs.emplace_back();
  for (auto& [_, kept] : std::exchange(machine.before_capture, {}))
    memcpy(kept.first.mutable_data(), kept.second.data(), std::min(kept.second.size(), kept.first.nbytes()));
  machine.capturing = begins;
  return machine.graphs.size() - 1;
}

// torch hands a boxed kernel a stack that may hold more than its own arguments.
template <void (*function)(const OperatorHandle&, Stack&)>
void boxed(const OperatorHandle& op, Stack* whole) {
  auto first = whole->end() - op.schema().arguments().size();
  Stack stack(first, whole->end());
  whole->erase(first, whole->end());
  function(op, stack);
  whole->insert(whole->end(), stack.begin(), stack.end());
}

void copy(const OperatorHandle& op, Stack& stack) {
  check();
  Tensor target = stack[0].toTensor(), source = stack[1].toTensor();
  bool blocks = !stack[2].toBool();
  if (target.is_cuda() && source.is_cuda()) return launch(op, stack);
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (blocks && target.numel()) wait_for_all();
  if (blocks || target.is_cuda() || target.is_meta()) {
    on_host(target).copy_(on_host(source));
  } else {
    Tensor values = on_host(source).clone();
    target.fill_(77);  // until the copy arrives
    Lock lock(machine.mutex);
    machine.copies.push_back({++machine.queued, laid_over(target.storage(), target), values});
  }
  stack = {target};
}

// These touch no element, so the CPU's kernel can have the device's tensors.
void reshape(const OperatorHandle& op, Stack& stack) {
  c10::DeviceGuard guard(stack[0].toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
}

using Optional = std::optional<c10::ScalarType>;

Tensor empty(c10::IntArrayRef size, Optional dtype, std::optional<c10::Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_memory, c10::DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, Optional dtype, std::optional<c10::Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, c10::DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

void install() {
  // torch has made its hooks by now, and keeps them for good. Neither class has any data.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::DeviceGuardImplRegistrar(kCUDA, new Guard);
  c10::SetAllocator(kCUDA, &device_memory);
  c10d::TimerRegistry()->Register(kCUDA, [](Device) { return std::make_unique<DdpTimer>(); });
  pthread_atfork([] { machine.mutex.lock(); }, [] { machine.mutex.unlock(); }, [] {
    new (&machine.mutex) std::recursive_mutex;
    machine.forked = machine.started.load();
  });

  using torch::CppFunction;
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", [](Tensor&, Stream) {});
  library.impl("copy_", CppFunction::makeFromBoxedFunction<boxed<copy>>());
  for (auto* name : {"_convolution", "convolution_backward"})
    library.impl(name, CppFunction::makeFromBoxedFunction<boxed<launch>>());
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNamesForDispatchKey(DispatchKey::CPU)) {
    auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    auto& results = op->schema().returns();
    bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
    bool reshapes = is_view || is_among(name.name, {"set_", "resize_", "is_set_to"});
    library.impl(c10::toString(name).c_str(), reshapes ? CppFunction::makeFromBoxedFunction<boxed<reshape>>()
                                                       : CppFunction::makeFromBoxedFunction<boxed<launch>>());
  }
}

void start(int64_t capacity, bool noisy) {
  machine.capacity = capacity, machine.noisy = noisy, machine.started = true;
  for (DeviceIndex device = 0; device < machine.devices; device++)
    machine.generators.push_back(at::make_generator<Generator>(device));
  at::globalContext().lazyInitDevice(kCUDA);
}

}  // namespace

// Through ctypes, so that neither torch's modes nor its compiler see these calls. None of them throws.
extern "C" {
void set_devices(int count) { machine.devices = count; }
int get_device() { return current; }
int is_forked() { return machine.forked; }
int is_capturing() { return machine.capturing; }
int count_waits() { return machine.waits; }
void set_error(const char* text) { machine.error = text; }
void set_broken(int device) { machine.broken[device] = true; }
void hang() { machine.hangs = true; }
}

TORCH_LIBRARY(simulated_gpu, library) {
  library.def("install", install);
  library.def("start", start);
  library.def("share", [](int64_t device, int64_t descriptor) { machine.shared[device] = descriptor; });
  library.def("check", check);
  library.def("pin", pin);
  library.def("capture", capture);
  library.def("replay", replay);
  library.def("generator", [](int64_t device) { return machine.generators.at(device); });
  library.def("on_host(Tensor tensor) -> Tensor");
  library.impl("on_host", DispatchKey::CompositeExplicitAutograd, on_host);
  library.impl("on_host", DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  library.def("take_back", [](const Tensor& tensor, std::string text) {
    tensor.unsafeGetTensorImpl()->release_storage_and_set_meta_custom_data_ptr_error_msg_(text);
  });
  library.def("resize", [](Storage storage, int64_t size) { resize(storage, size); });
}
