// Gives a CPU build of torch a CUDA device: its guard, allocator and hooks, which all call Python.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;

static int64_t (*python)(const char*, int64_t, int64_t, int64_t);
static constexpr int kDevices = 2;
static thread_local int64_t current[kDevices];

static int64_t ask(const char* name, int64_t a = 0, int64_t b = 0, int64_t c = 0) {
  return python ? python(name, a, b, c) : 0;
}

static Device gpu(int64_t index) { return {kCUDA, static_cast<DeviceIndex>(index)}; }
static int index_of(Device device) { return device.has_index() ? device.index() : ask("device"); }
static Stream stream_on(Device device, int64_t handle) {
  return Stream(Stream::UNSAFE, gpu(index_of(device)), handle);
}

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return gpu(ask("device")); }
  void setDevice(Device device) const override { ask("set_device", device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    ask("restore_device", device.index());
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    return stream_on(device, current[index_of(device)]);
  }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const override {
    return stream_on(device, ask("new_stream", index_of(device)));
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    current[stream.device_index()] = stream.id();
    return before;
  }
  void synchronizeStream(const Stream& stream) const override {
    ask("synchronize_stream", stream.id(), stream.device_index());
  }
  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    *event = reinterpret_cast<void*>(ask("record", stream.id(), stream.device_index()));
  }
  void block(void* event, const Stream& stream) const override {
    if (event) ask("block", stream.id(), stream.device_index(), reinterpret_cast<int64_t>(event));
  }
  bool queryEvent(void* event) const override {
    return !event || ask("query_event", reinterpret_cast<int64_t>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event) ask("synchronize_event", reinterpret_cast<int64_t>(event));
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    ask("record_stream", stream.id(), stream.device_index(), reinterpret_cast<int64_t>(data.get()));
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

static DataPtr allocate(int64_t nbytes, int device) {
  void* data = reinterpret_cast<void*>(ask("allocate", current[device], device, nbytes));
  return {data, data, [](void* data) { ask("free", reinterpret_cast<int64_t>(data)); }, gpu(device)};
}

struct Memory final : Allocator {
  DataPtr allocate(size_t nbytes) override { return ::allocate(nbytes, ask("device")); }
  void copy_data(void*, const void*, size_t) const override { std::abort(); }
};
static Memory memory;

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return ask("has_context", index); }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return ask("device"); }
  Allocator* getPinnedMemoryAllocator() const override { return GetAllocator(kCPU); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" {
void connect_python(decltype(python) callback) { python = callback; }

int64_t* current_streams() { return current; }

// It has the dtype and the layout of ``like``.
TensorImpl* new_tensor(TensorImpl* like, int device) {
  size_t nbytes = like->storage().nbytes();
  Storage storage(Storage::use_byte_size_t(), nbytes, allocate(nbytes, device), &memory, true);
  auto made =
      make_intrusive<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CUDA), like->dtype());
  made->set_sizes_and_strides(like->sizes(), like->strides());
  return made.release();
}

void drop_tensor(TensorImpl* tensor) { intrusive_ptr<TensorImpl>::reclaim(tensor); }

// What it held is lost.
void resize_storage(StorageImpl* storage, int64_t nbytes) {
  storage->set_data_ptr_noswap(allocate(nbytes, storage->device().index()));
  storage->set_nbytes(nbytes);
}
}
