// Writes down how it is called. It includes the real header, so the compiler checks each signature.
#include <nccl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

char stub_log[1 << 20];
char stub_failing[64];  // The function that returns stub_error.
int stub_error, stub_state, stub_busy_polls, stub_destroy_ms;
int stub_version = STUB_VERSION;
static int busy;

static ncclResult_t outcome(const char* name) { return strcmp(name, stub_failing) ? 0 : stub_error; }
static ncclResult_t begin(const char* name) {
  if (outcome(name)) return outcome(name);
  busy = stub_busy_polls;
  return busy ? ncclInProgress : ncclSuccess;
}

#define NOTE(format, ...) sprintf(strchr(stub_log, 0), "%s" format "\n", __func__, ##__VA_ARGS__)
#define ON(format, ...) \
  NOTE(format " %p %p", __VA_ARGS__, (void*)comm, (void*)stream); \
  return outcome(__func__)
#define DATA const void *from, void *to, size_t count, ncclDataType_t type
#define WHERE ncclComm_t comm, cudaStream_t stream

ncclResult_t ncclGetVersion(int* version) { *version = stub_version; return 0; }
const char* ncclGetErrorString(ncclResult_t result) { return "the text"; }
const char* ncclGetLastError(ncclComm_t comm) { return "the detail"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  NOTE("");
  for (int i = 0; i < NCCL_UNIQUE_ID_BYTES; i++) id->internal[i] = 2 * i;
  return 0;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* given) {
  int intact = 0;
  for (int i = 0; i < NCCL_UNIQUE_ID_BYTES; i++) intact += id.internal[i] == (char)(2 * i);
  ncclConfig_t usual = NCCL_CONFIG_INITIALIZER, config = usual;
  memcpy(&config, given, given->size);
  size_t rest = __builtin_offsetof(ncclConfig_t, cgaClusterSize);
  int unset = !memcmp((char*)&config + rest, (char*)&usual + rest, given->size - rest);
  NOTE(" size=%d rank=%d id=%d magic=%d blocking=%d unset=%d", size, rank, intact,
       config.magic == usual.magic, config.blocking, unset);
  *comm = (ncclComm_t)0xc0000000000c;
  return begin(__func__);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = busy ? ncclInProgress : stub_state;
  if (busy > 0 && !--busy) NOTE(" settled");
  return 0;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* count) { NOTE(""); return 0; }
ncclResult_t ncclCommFinalize(ncclComm_t comm) { NOTE(" %p", (void*)comm); return begin(__func__); }
ncclResult_t ncclCommAbort(ncclComm_t comm) { NOTE(" %p", (void*)comm); return busy = 0; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  NOTE(" %p", (void*)comm);
  return usleep(1000 * stub_destroy_ms);
}
ncclResult_t ncclGroupStart(void) { NOTE(""); return 0; }
ncclResult_t ncclGroupEnd(void) { NOTE(""); return begin(__func__); }

ncclResult_t ncclAllReduce(DATA, ncclRedOp_t op, WHERE) {
  ON(" %p %p %zu %d %d", from, to, count, type, op);
}
ncclResult_t ncclReduceScatter(DATA, ncclRedOp_t op, WHERE) {
  ON(" %p %p %zu %d %d", from, to, count, type, op);
}
ncclResult_t ncclReduce(DATA, ncclRedOp_t op, int root, WHERE) {
  ON(" %p %p %zu %d %d %d", from, to, count, type, op, root);
}
ncclResult_t ncclBroadcast(DATA, int root, WHERE) {
  ON(" %p %p %zu %d %d", from, to, count, type, root);
}
ncclResult_t ncclAllGather(DATA, WHERE) { ON(" %p %p %zu %d", from, to, count, type); }
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, WHERE) {
  ON(" %p %zu %d %d", from, count, type, peer);
}
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, WHERE) {
  ON(" %p %zu %d %d", to, count, type, peer);
}
