"""The part of UCC's binary interface that is used. A test compares it with the real header.

A union is declared as its largest member, or padded to that size, and an enum as ``int``.
"""

from typing import Any, Final

import cffi

ffi: Any = cffi.FFI()
ffi.cdef("""
typedef struct { int status; } ucc_coll_req_t;
typedef struct {
    uint64_t mask; int thread_mode; uint64_t coll_types, reduction_types; int sync_type;
} ucc_lib_params_t;
typedef struct {
    int (*allgather)(char *, char *, size_t, void *, void **);
    int (*req_test)(void *);
    int (*req_free)(void *);
    void *coll_info;
    uint32_t n_oob_eps, oob_ep;
} ucc_oob_coll_t;
typedef struct { void *segments; uint64_t n_segments; } ucc_mem_map_params_t;
typedef struct {
    uint64_t mask; int type, sync_type; ucc_oob_coll_t oob; uint64_t ctx_id;
    ucc_mem_map_params_t mem_params;
} ucc_context_params_t;
typedef struct {
    uint64_t mask, flags; int ordering; uint64_t outstanding_colls, ep; void *ep_list;
    int ep_range; uint64_t team_size; int sync_type; ucc_oob_coll_t oob; void *p2p_conn[5];
    ucc_mem_map_params_t mem_params; uint64_t ep_map[4], id;
} ucc_team_params_t;
typedef struct { uintptr_t buffer; uint64_t count, datatype; int mem_type; } ucc_coll_buffer_info_t;
typedef struct {
    uint64_t mask; int coll_type;
    union { ucc_coll_buffer_info_t info; uint64_t info_v[5]; } src, dst;
    int op; uint64_t flags, root; int error_type; uint16_t tag; void *global_work_buffer, *cb[2];
    double timeout;
    struct { uint64_t start; int64_t stride; uint64_t size; } active_set;
    void *src_memh, *dst_memh;
} ucc_coll_args_t;

void ucc_get_version(unsigned *, unsigned *, unsigned *);
const char *ucc_status_string(int);
int ucc_lib_config_read(const char *, const char *, void **);
void ucc_lib_config_release(void *);
int ucc_init_version(unsigned, unsigned, const ucc_lib_params_t *, void *, void **);
int ucc_context_config_read(void *, const char *, void **);
void ucc_context_config_release(void *);
int ucc_context_create(void *, const ucc_context_params_t *, void *, void **);
int ucc_context_progress(void *);
int ucc_context_destroy(void *);
int ucc_team_create_post(void **, uint32_t, const ucc_team_params_t *, void **);
int ucc_team_create_test(void *);
int ucc_team_destroy(void *);
int ucc_collective_init(ucc_coll_args_t *, ucc_coll_req_t **, void *);
int ucc_collective_post(ucc_coll_req_t *);
int ucc_collective_finalize(ucc_coll_req_t *);
// Exported, though only UCC's internal headers declare them.
int ucc_mc_available(int);
int ucc_ec_available(int);
void ucc_log_push_handler(void *);
void ucc_log_pop_handler(void);
int ucc_context_progress_register(void *, void *, void *);
int ucc_context_progress_deregister(void *, void *, void *);
int ucc_tl_context_get(void *, const char *, void **);
int ucc_tl_context_put(void *);
// Internal too, and the same in all known versions. A table is declared only as far as it is used.
struct progress_entry { struct progress_entry *prev, *next; void *fn; uintptr_t arg; };
struct tl_ucp_worker {
    uintptr_t ucp_context, ucp_worker; size_t ucp_addrlen; void *worker_address;
    struct { uint32_t n_buckets; } *ep_hash;
};

void ucp_get_version(unsigned *, unsigned *, unsigned *);
int8_t ucp_worker_create(uintptr_t, void *, uintptr_t *);
void ucp_worker_destroy(uintptr_t);
unsigned ucp_worker_progress(uintptr_t);
int8_t ucp_worker_get_address(uintptr_t, void **, size_t *);
void ucp_worker_release_address(uintptr_t, void *);
struct ucm_options { int log_level, enable_events; };
extern struct ucm_options ucm_global_opts;
void ucs_log_push_handler(void *);
void ucs_log_pop_handler(void);

int sched_yield(void);
size_t malloc_usable_size(void *);
// The start of a `struct shmid_ds`.
struct shm_owner { int key; unsigned uid, gid, cuid, cgid, mode; char rest[128]; };
int shmctl(int, int, struct shm_owner *);
int ioctl(int, unsigned long, ...);
int vsnprintf(char *, size_t, const char *, void *);
""")
libc: Any = ffi.dlopen(None)

UCC_OK: Final = 0
UCC_ERR_NO_MESSAGE: Final = -6
UCC_ERR_TIMED_OUT: Final = -8
UCC_THREAD_MULTIPLE: Final = 2
UCC_EE_CUDA_STREAM: Final = 0
UCC_LIB_PARAM_FIELD_THREAD_MODE: Final = 1 << 0
UCC_TEAM_PARAM_FIELD_EP: Final = 1 << 2
UCC_TEAM_PARAM_FIELD_EP_RANGE: Final = 1 << 4
UCC_TEAM_PARAM_FIELD_OOB: Final = 1 << 7
UCC_TEAM_PARAM_FIELD_ID: Final = 1 << 11
UCC_COLLECTIVE_EP_RANGE_CONTIG: Final = 0
UCC_COLL_ARGS_FIELD_FLAGS: Final = 1 << 0
UCC_COLL_ARGS_FIELD_ACTIVE_SET: Final = 1 << 4
UCC_COLL_ARGS_FLAG_IN_PLACE: Final = 1 << 0

# UCX's values, which UCC's own logger copies.
LOG_LEVEL_ERROR: Final = 1
LOG_LEVEL_WARN: Final = 2
LOG_FUNC_RC_STOP: Final = 0
LOG_FUNC_RC_CONTINUE: Final = 1

# UCC's values, by aiocoll's names.
MEMORY_TYPES: Final = {"cpu": 0, "cuda": 1}
COLLECTIVES: Final = {
    "allgather": 1 << 0,
    "allreduce": 1 << 2,
    "alltoall": 1 << 3,
    "barrier": 1 << 5,
    "broadcast": 1 << 6,
    "reduce": 1 << 11,
    "reduce_scatter": 1 << 12,
}
REDUCTIONS: Final = {"sum": 0, "prod": 1, "max": 2, "min": 3, "and": 7, "or": 8, "xor": 9}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64, 128)]
DTYPES: Final = {
    name: index << 3 for index, name in enumerate([*_INTEGERS, "float16", "float32", "float64"])
}
