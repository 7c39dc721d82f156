#include "streams.h"

#include <chrono>
#include <deque>
#include <memory>
#include <optional>
#include <set>

#include "memory.h"

using namespace shim;
using Clock = std::chrono::steady_clock;

struct Node {
  Work work;
  std::function<bool()> open;  // a gate has this instead
};

struct CUgraph_st {
  std::vector<Node> nodes;
};

struct CUgraphExec_st {
  std::vector<Node> nodes;
};

struct CUstream_st {
  const int device = current_device();
  std::deque<Node> queue;
  std::unique_ptr<CUgraph_st> capture;
};

struct CUevent_st {
  bool timed;
  bool captured = false, awaited = false;
  cudaStream_t stream = nullptr;
  // Null until it is recorded, and empty until the stream gets there.
  std::shared_ptr<std::optional<Clock::time_point>> reached = nullptr;
};

namespace {

auto& streams = *new std::set<cudaStream_t>;
thread_local cudaStream_t capturing = nullptr;

CUstream_st& checked(cudaStream_t stream) {
  require(streams.count(stream), "the stream is the default one, or was destroyed", cudaErrorInvalidResourceHandle);
  require(stream->device == current_device(), "the stream is another device's", cudaErrorInvalidResourceHandle);
  return *stream;
}

CUevent_st& uncaptured(cudaEvent_t event) {
  require(!event->captured, "an event that was recorded in a capture cannot be waited for", cudaErrorCapturedEvent);
  return *event;
}

// Stops early at a closed gate.
template <class Done>
void run_until(CUstream_st& stream, Done done) {
  const auto can_go_on = [&] {
    return !stream.queue.empty() && (stream.queue.front().work || stream.queue.front().open());
  };
  if (failed() || !can_go_on()) return;
  const DeviceAccess access;
  for (; can_go_on() && !done(); stream.queue.pop_front()) {
    if (stream.queue.front().work) stream.queue.front().work();
  }
}

bool try_to_finish(CUstream_st& stream) {
  run_until(stream, [] { return false; });
  return stream.queue.empty();
}

constexpr char kMayHang[] = "a blocking wait depends on another rank, and would hang if that had failed";

void finish(CUstream_st& stream) { require(try_to_finish(stream) || failed(), kMayHang); }

// Tests can have one device fail as it waits for its Nth step.
void fail_if_asked(CUevent_st& event) {
  static long long steps[kMaxDevices];
  const long long fatal = setting("LLMBENCH_SHIM_FAIL_AFTER", 0);
  if (fatal == 0 || current_device() != setting("LLMBENCH_SHIM_FAILING_DEVICE", 0) || exchange(&event.awaited, true))
    return;
  require(++steps[current_device()] < fatal, "an illegal memory access was encountered", cudaErrorIllegalAddress);
}

bool try_to_reach(cudaEvent_t event) {
  fail_if_asked(*event);
  require_no_capture("waiting for an event");
  if (!uncaptured(event).reached || *event->reached) return true;
  // The device may just have got there, or be far ahead and have overwritten what the host is about to read.
  const bool ahead = chance()() % 2;
  run_until(*event->stream, [&] { return !ahead && *event->reached; });
  return event->reached->has_value();
}

void add_node(cudaStream_t stream, Node node) {
  if (checked(stream).capture) return stream->capture->nodes.push_back(std::move(node));
  require_no_capture("work on another stream");
  stream->queue.push_back(std::move(node));
}

template <class Ready>
cudaError_t query(Ready ready) {
  bool is_ready = false;
  const cudaError_t status = call([&] { is_ready = ready(); });
  return status == cudaSuccess && !is_ready ? cudaErrorNotReady : status;
}

}  // namespace

void shim::enqueue(cudaStream_t stream, Work work) { add_node(stream, {std::move(work), nullptr}); }
void shim::enqueue_gate(cudaStream_t stream, std::function<bool()> open) {
  add_node(stream, {nullptr, std::move(open)});
}

void shim::finish_all_streams() {
  for (cudaStream_t stream : streams) {
    if (stream->device == current_device()) finish(*stream);
  }
}

void shim::require_no_capture(const char* action) {
  if (capturing && !failed()) fail(cudaErrorStreamCaptureUnsupported, "%s is not allowed during a capture", action);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return call([&] { streams.insert(*stream = new CUstream_st); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call([&] {
    require_no_capture("waiting for a stream");
    ++counted.waits;
    finish(checked(stream));
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return query([&] {
    require_no_capture("asking about a stream");
    return try_to_finish(checked(stream));
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return release([&] {
    const std::unique_ptr<CUstream_st> owned(&checked(stream));
    streams.erase(stream);
    if (capturing == stream) capturing = nullptr;
    finish(*stream);
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call([&] { *event = new CUevent_st{!(flags & cudaEventDisableTiming)}; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&] {
    event->captured = checked(stream).capture != nullptr;
    event->awaited = false;
    event->stream = stream;
    event->reached = std::make_shared<std::optional<Clock::time_point>>();
    enqueue(stream, [reached = event->reached] { *reached = Clock::now(); });
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] {
    ++counted.waits;
    require(try_to_reach(event), kMayHang);
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return query([&] { return try_to_reach(event); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    for (cudaEvent_t event : {start, end}) {
      require(uncaptured(event).timed && event->reached, "an event is untimed, or was never recorded",
              cudaErrorInvalidResourceHandle);
      require(event->reached->has_value(), "an event was timed before it was waited for", cudaErrorNotReady);
    }
    *milliseconds = std::chrono::duration<float, std::milli>(**end->reached - **start->reached).count();
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return release([&] { delete event; });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return call([&] {
    require_no_capture("another capture");
    checked(stream).capture = std::make_unique<CUgraph_st>();
    capturing = stream;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  return call([&] {
    require(stream && capturing == stream, "this thread is not capturing the stream", cudaErrorIllegalState);
    *graph = stream->capture.release();
    capturing = nullptr;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return call([&] { *executable = new CUgraphExec_st{graph->nodes}; });
}

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t stream) {
  return call([&] { checked(stream); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call([&] {
    require_no_capture("launching a graph");
    ++counted.graph_launches;
    for (const Node& node : executable->nodes) add_node(stream, node);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return release([&] { delete graph; });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return release([&] { delete executable; });
}
