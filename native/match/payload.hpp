// Payloads: the inputs of small calls, which travel in their records.
#pragma once

#include "match/encoding.hpp"
#include "match/rounds.hpp"

namespace aiocoll {

// Blocks are padded to the longest, so that a reader finds its own without a table.
size_t payload_bytes(const Op& op);
void write_payload(const Op& op, char* to);

// Finishes `op`, this rank's part in a collective whose inputs all came in their records.
void run_inlined(const Round& round, const Op& op, int rank, Reducer& reducer);

// The same in two halves, for ranks that do not see the records. `like` is any rank's call.
// The result is the same for all ranks in a kind for which same_for_all() holds.
void write_result(const Round& round, const Op& like, int rank, Reducer& reducer, std::string& to);
void read_result(Reader from, const Op& op);
// Finishes rank 1's part in an allreduce of two ranks, given rank 0's payload.
void reduce_with(std::string_view first, const Op& op, Reducer& reducer);

inline bool same_for_all(Kind kind) { return kind == Kind::Allreduce || kind == Kind::Allgather; }

}  // namespace aiocoll
