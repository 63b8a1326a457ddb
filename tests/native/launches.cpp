// Direct launches, with C functions that stand in for the driver and the engine.
#include "group.hpp"

namespace aiocoll {
namespace {

using namespace std::chrono_literals;

constexpr int kInProgress = 7, kCollectives = 60;

// Like NCCL's, it is for one thread at a time, and an abort frees it.
struct Communicator {
  uint64_t launched = 0, asked = 0;
};

struct Gpu {
  std::unique_ptr<Communicator> communicator = std::make_unique<Communicator>();
  std::atomic<uint64_t> kernels = 0;
  std::atomic<bool> aborted = false;
  const std::deque<Gpu>* all = nullptr;

  bool all_have(uint64_t count) const {
    return std::all_of(all->begin(), all->end(), [&](auto& gpu) { return gpu.kernels >= count; });
  }
};

struct Event {
  Gpu* gpu;
  uint64_t kernels;
};

template <class T>
uint64_t word(T* pointer) {
  return reinterpret_cast<uint64_t>(pointer);
}

int set_context(uint64_t) { return 0; }
int exchange_capture_mode(int*) { return 0; }
int wait_event(uint64_t, uint64_t, unsigned) { return 0; }

int record_event(uint64_t event, uint64_t stream) {
  Gpu* gpu = reinterpret_cast<Gpu*>(stream);
  *reinterpret_cast<Event*>(event) = {gpu, gpu->kernels};
  return 0;
}

int synchronize_event(uint64_t event) {
  const auto [gpu, kernels] = *reinterpret_cast<Event*>(event);
  while (!gpu->aborted && !gpu->all_have(kernels)) std::this_thread::sleep_for(50us);
  return 0;
}

int status(uint64_t handle, int* code) {
  Communicator& communicator = *reinterpret_cast<Communicator*>(handle);
  *code = communicator.asked++ ? 0 : kInProgress;
  return 0;
}

int launch(uint64_t stream, uint64_t handle, uint64_t number, uint64_t, uint64_t, uint64_t,
           uint64_t, uint64_t) {
  Communicator& communicator = *reinterpret_cast<Communicator*>(handle);
  CHECK(communicator.launched++ == number);
  communicator.asked = number % 2;
  ++reinterpret_cast<Gpu*>(stream)->kernels;
  return 0;
}

// What the scheduler and the launch thread do for one rank, with one collective at a time.
struct Launcher {
  Rank& rank;
  Gpu& gpu;
  Event& done;
  Random& random;
  std::atomic<int>& direct;
  Endpoint& endpoint = rank.endpoint;
  const uint64_t handle = word(gpu.communicator.get());

  void open() {
    endpoint.open_direct({{word(set_context)}, {word(exchange_capture_mode)}, {word(wait_event)},
                          {word(record_event)}, {word(synchronize_event)}, word(&gpu), word(&gpu),
                          {word(status)}, handle, kInProgress}, "confirm ");
    endpoint.allow_direct(0);
  }

  void start(Call& call, uint64_t number, Route route) {
    call.kind = Kind::Allreduce;
    call.reduction = Reduction::Max;
    call.inputs = {std::string(1, '\0')};
    Op& op = prepare(call, route);
    op.ordered = true;
    const Program head{random.one_in(2), word(&done), {word(launch)}, {word(&gpu), handle, number}};
    if (!random.one_in(5)) op.program.assign(reinterpret_cast<const char*>(&head), sizeof head);
    endpoint.submit(&op);
    endpoint.launch();
    rank.poll(call, random.one_in(2) ? Endpoint::Spin : Endpoint::Watch);
    endpoint.launch();
  }

  void check() {
    endpoint.hold_engine();
    ++gpu.communicator->launched, --gpu.communicator->launched;
    endpoint.release_engine();
  }

  bool finish(Call& call, uint64_t number, Route route) {
    rank.await(call);
    if (call.outcome) return false;
    if (call.outcome.order < 0) return ++direct;
    CHECK(call.outcome.order == int64_t(number));
    endpoint.hold_engine();
    launch(word(&gpu), handle, number, 0, 0, 0, 0, 0);
    gpu.communicator->asked = 1;
    endpoint.release_engine();
    endpoint.allow_direct(number + 1);
    Call confirmation;
    confirmation.key = "confirm " + std::to_string(number);
    endpoint.submit(&prepare(confirmation, route));
    rank.await(confirmation);
    return !confirmation.outcome;
  }

  void abort() {
    endpoint.allow_direct(-1);
    endpoint.hold_engine();
    gpu.communicator.reset();
    gpu.aborted = true;
    endpoint.close_direct();
    endpoint.release_engine();
  }
};

// What the scheduler does when the control channel says that rank 0 has closed.
void tell_of_close(Endpoint& endpoint) {
  endpoint.allow_direct(-1);
  if (endpoint.direct_state().oldest_order >= 0) endpoint.close({0});
}

}  // namespace

// Ranks take either path. Rank 0 may end in mid-flight, with its engine or its endpoint first.
void direct_launches(Group& group, Random& random) {
  group.open(0, group.size());
  const Route route = group.setting == kCellsOnOneHost ? Route::Cells : Route::Engine;
  const int last = random.one_in(3) ? kCollectives : random.below(kCollectives);
  std::deque<Gpu> gpus(group.size());
  std::deque<Event> events(group.size());
  std::atomic<int> direct = 0;
  for (int r = 0; r < group.size(); ++r) gpus[r].all = &gpus;
  for (int r = 0; r < group.size(); ++r) {
    group.spawn(r, r + 1, [&, r](Rank& rank, Random& random) {
      Launcher launcher{rank, gpus[r], events[r], random, direct};
      launcher.open();
      int number = 0;
      for (; number < kCollectives; ++number) {
        Call call;
        launcher.start(call, number, route);
        if (random.one_in(2)) launcher.check();
        if (r == 0 && number == last) {
          if (random.one_in(2)) launcher.abort();
          group.close(0);
          for (int i = 1; i < group.size(); ++i) tell_of_close(group.ranks[i]->endpoint);
          rank.await(call);
          break;
        }
        if (!launcher.finish(call, number, route)) break;
        CHECK(gpus[r].all_have(number + 1));
      }
      CHECK(number == kCollectives || number >= last - 1);
      launcher.abort();
      if (number < kCollectives && r) group.close(r);
    });
  }
  group.join();
  CHECK(direct || last < kCollectives);
}

}  // namespace aiocoll
