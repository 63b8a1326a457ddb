// A CUDA driver with two GPUs that finish all work at once. Their memory is the host's.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Defines a function, and NAME_calls, which counts its calls.
#define STUB(name, parameters, ...) \
  _Atomic long name##_calls;        \
  int name parameters {             \
    name##_calls++;                 \
    __VA_ARGS__;                    \
    return 0;                       \
  }

enum { INVALID_CONTEXT = 201, DEPTH = 64 };
static _Atomic intptr_t handles = 0x1000;
// A context is its device's ordinal plus 1. The bottom of a new thread's stack is no context.
static _Thread_local intptr_t contexts[DEPTH];
static _Thread_local int top, capture_mode;

#define CREATE(handle) \
  if (!contexts[top]) return INVALID_CONTEXT; \
  *handle = handles++

STUB(cuInit, (unsigned flags))
STUB(cuGetErrorString, (int code, const char** text), *text = "refused by the stub")
STUB(cuDeviceGetCount, (int* count), *count = 2)
STUB(cuDeviceGet, (int* device, int ordinal), *device = ordinal)
STUB(cuDeviceGetUuid_v2, (char* uuid, int device), memset(uuid, device + 1, 16))
STUB(cuDevicePrimaryCtxRetain, (intptr_t* context, int device), *context = device + 1)

STUB(cuCtxGetCurrent, (intptr_t* context), *context = contexts[top])
STUB(cuCtxSetCurrent, (intptr_t context), contexts[top] = context)
STUB(cuCtxPushCurrent_v2, (intptr_t context),
     if (top == DEPTH - 1) return INVALID_CONTEXT; contexts[++top] = context)
STUB(cuCtxPopCurrent_v2, (intptr_t* context),
     if (!top) return INVALID_CONTEXT; if (context) *context = contexts[top]; top--)
STUB(cuThreadExchangeStreamCaptureMode, (int* mode),
     int before = capture_mode; capture_mode = *mode; *mode = before)

STUB(cuStreamCreate, (intptr_t* stream, unsigned flags), CREATE(stream))
STUB(cuStreamCreateWithPriority, (intptr_t* stream, unsigned flags, int priority), CREATE(stream))
STUB(cuStreamDestroy_v2, (intptr_t stream))
STUB(cuStreamIsCapturing, (intptr_t stream, int* status), *status = 0)
STUB(cuStreamWaitEvent, (intptr_t stream, intptr_t event, unsigned flags))

STUB(cuEventCreate, (intptr_t* event, unsigned flags), CREATE(event))
STUB(cuEventDestroy_v2, (intptr_t event))
STUB(cuEventRecord, (intptr_t event, intptr_t stream))
STUB(cuEventQuery, (intptr_t event))
STUB(cuEventSynchronize, (intptr_t event))

STUB(cuPointerGetAttribute, (int* ordinal, int attribute, void* address),
     *ordinal = contexts[top] ? contexts[top] - 1 : 0)
STUB(cuMemAllocAsync, (void** address, size_t size, intptr_t stream), *address = malloc(size))
STUB(cuMemFreeAsync, (void* address, intptr_t stream), free(address))
STUB(cuMemHostAlloc, (void** address, size_t size, unsigned flags), *address = malloc(size))
STUB(cuMemcpyAsync, (void* to, void* from, size_t size, intptr_t stream), memmove(to, from, size))

// Commit 0175fc2 asks for it, and no benchmark makes a strided copy.
STUB(cuMemcpy2DAsync_v2, (void* copy, intptr_t stream), abort())
