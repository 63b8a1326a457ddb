// Prints the driver calls that carry handles, addresses or sizes. The test supplies the others.
#include <stdio.h>
#include <string.h>

typedef unsigned long long Address;

#define SAY(format, ...) return printf("%s " format "\n", __func__, __VA_ARGS__), 0

int cuGetErrorString(int code, const char** text) { return *text = "the text", 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, 0, 16), uuid[15] = device, 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = (void*)0xc0000000000c, 0; }
int cuCtxPushCurrent_v2(void* context) { return context == (void*)0xc0000000000c ? 0 : 201; }
int cuEventQuery(void* event) { return event == (void*)0xe0000000000e ? 600 : 400; }
int cuEventSynchronize(void* event) { return 700; }

int cuStreamCreate(void** stream, unsigned flags) {
  *stream = (void*)0x500000000005;
  SAY("%u", flags);
}
int cuEventCreate(void** event, unsigned flags) {
  *event = (void*)0xe0000000000e;
  SAY("%u", flags);
}
int cuMemAllocAsync(Address* address, size_t size, void* stream) {
  *address = 0xa0000000000a;
  SAY("%zu %p", size, stream);
}
int cuMemFreeAsync(Address address, void* stream) { SAY("%#llx %p", address, stream); }
int cuEventRecord(void* event, void* stream) { SAY("%p %p", event, stream); }
int cuEventDestroy_v2(void* event) { SAY("%p", event); }
int cuStreamWaitEvent(void* stream, void* event, unsigned flags) {
  SAY("%p %p %u", stream, event, flags);
}
int cuMemcpyAsync(Address to, Address from, size_t size, void* stream) {
  SAY("%#llx %#llx %zu %p", to, from, size, stream);
}
int cuPointerGetAttribute(int* ordinal, int attribute, Address address) {
  *ordinal = 1;
  SAY("%d %#llx", attribute, address);
}
