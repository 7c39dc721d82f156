#include "streams.h"

#include <chrono>
#include <deque>
#include <memory>
#include <optional>
#include <set>

#include "memory.h"

using namespace shim;
using Clock = std::chrono::steady_clock;

struct CUgraph_st {
  std::vector<Work> nodes;
};

struct CUgraphExec_st {
  std::shared_ptr<const std::vector<Work>> nodes;
};

struct CUstream_st {
  std::deque<Work> queue;
  std::unique_ptr<CUgraph_st> capture;
};

struct CUevent_st {
  bool timed;
  bool captured = false;
  cudaStream_t stream = nullptr;
  // Null until it is recorded, and empty until the stream gets there.
  std::shared_ptr<std::optional<Clock::time_point>> reached = nullptr;
};

namespace {

auto& streams = *new std::set<cudaStream_t>;
thread_local cudaStream_t capturing = nullptr;

CUstream_st& checked(cudaStream_t stream) {
  require(streams.count(stream), "the stream is the default one, or was destroyed", cudaErrorInvalidResourceHandle);
  return *stream;
}

CUevent_st& uncaptured(cudaEvent_t event) {
  require(!event->captured, "an event that was recorded in a capture cannot be waited for", cudaErrorCapturedEvent);
  return *event;
}

template <class Done>
void run_until(CUstream_st& stream, Done done) {
  if (failed() || stream.queue.empty()) return;
  const DeviceAccess access;
  for (; !stream.queue.empty() && !done(); stream.queue.pop_front()) stream.queue.front()();
}

void finish(CUstream_st& stream) {
  run_until(stream, [] { return false; });
}

}  // namespace

void shim::enqueue(cudaStream_t stream, Work work) {
  if (checked(stream).capture) return stream->capture->nodes.push_back(std::move(work));
  require_no_capture("work on another stream");
  stream->queue.push_back(std::move(work));
}

void shim::finish_all_streams() {
  for (cudaStream_t stream : streams) finish(*stream);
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
    event->stream = stream;
    event->reached = std::make_shared<std::optional<Clock::time_point>>();
    enqueue(stream, [reached = event->reached] { *reached = Clock::now(); });
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] {
    static long long calls = 0;
    const long long fatal = setting("LLMBENCH_SHIM_FAIL_AFTER", 0);
    require(++calls < fatal || fatal == 0, "an illegal memory access was encountered", cudaErrorIllegalAddress);
    require_no_capture("waiting for an event");
    ++counted.waits;
    if (!uncaptured(event).reached || *event->reached) return;
    // The device may just have got there, or be far ahead and have overwritten what the host is about to read.
    const bool ahead = chance()() % 2;
    run_until(*event->stream, [&] { return !ahead && *event->reached; });
  });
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
  return call([&] { *executable = new CUgraphExec_st{std::make_shared<std::vector<Work>>(graph->nodes)}; });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call([&] {
    require_no_capture("launching a graph");
    ++counted.graph_launches;
    enqueue(stream, [nodes = executable->nodes] {
      for (const Work& node : *nodes) node();
    });
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return release([&] { delete graph; });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return release([&] { delete executable; });
}
