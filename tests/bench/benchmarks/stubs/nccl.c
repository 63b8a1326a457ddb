// An NCCL for two ranks on one host. Until `stub_sums` is cleared its allreduce really sums, so
// that a group can prove itself. After that it only notes the launch.
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INT32 = 2, FLOAT32 = 7, SUM = 0, MOST = 1024 };

typedef struct { char path[128]; } Id;
typedef union { int32_t whole; float real; } Item;
typedef struct { _Atomic long steps; Item items[MOST]; } Post;
typedef struct { Post *mine, *other; } Comm;

int stub_sums = 1;
_Atomic long stub_launches;
_Atomic int64_t stub_launched_ns;  // The last launch, by CLOCK_MONOTONIC.

int ncclGetVersion(int* version) { return *version = 23003, 0; }
const char* ncclGetErrorString(int code) { return "refused by the stub"; }
const char* ncclGetLastError(Comm* comm) { return ""; }
int ncclCommGetAsyncError(Comm* comm, int* state) { return *state = 0; }
int ncclCommCount(Comm* comm, int* count) { return *count = 2, 0; }
int ncclCommFinalize(Comm* comm) { return 0; }
int ncclCommDestroy(Comm* comm) { return 0; }
int ncclCommAbort(Comm* comm) { return 0; }
int ncclGroupStart(void) { return 0; }
int ncclGroupEnd(void) { return 0; }

int ncclGetUniqueId(Id* id) {
  snprintf(id->path, sizeof id->path, "%s/nccl-XXXXXX", getenv("STUB_FOLDER"));
  int file = mkstemp(id->path);
  return file < 0 || ftruncate(file, 2 * sizeof(Post)) || close(file) ? SYSTEM_ERROR : 0;
}

int ncclCommInitRankConfig(Comm** comm, int size, Id id, int rank, void* config) {
  if (size != 2) return INVALID_ARGUMENT;
  int file = open(id.path, O_RDWR);
  Post* posts = mmap(NULL, 2 * sizeof(Post), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (posts == MAP_FAILED) return SYSTEM_ERROR;
  *comm = malloc(sizeof(Comm));
  **comm = (Comm){posts + rank, posts + 1 - rank};
  return 0;
}

static void meet(Comm* comm) {
  for (long step = ++comm->mine->steps; comm->other->steps < step;) usleep(100);
}

int ncclAllReduce(Item* from, Item* to, size_t count, int type, int op, Comm* comm, void* stream) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  stub_launched_ns = now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
  stub_launches++;
  if (!stub_sums) return 0;
  if (count > MOST || op != SUM || (type != INT32 && type != FLOAT32)) return INVALID_ARGUMENT;
  memcpy(comm->mine->items, from, count * sizeof(Item));
  meet(comm);
  for (size_t i = 0; i < count; i++) {
    Item a = comm->mine->items[i], b = comm->other->items[i];
    to[i] = type == INT32 ? (Item){.whole = a.whole + b.whole} : (Item){.real = a.real + b.real};
  }
  meet(comm);
  return 0;
}

#define REFUSED(name) \
  int name(void) { return INVALID_ARGUMENT; }
