// Work on a stream happens only once something waits for it, so a missing wait gives wrong results every time.
#pragma once

#include "device.h"

namespace shim {

using Work = std::function<void()>;

// Adds to the stream, or to the graph that it is capturing.
void enqueue(cudaStream_t stream, Work work);
// Holds up what follows it until `open` says otherwise.
void enqueue_gate(cudaStream_t stream, std::function<bool()> open);
// Those of the thread's device.
void finish_all_streams();
void require_no_capture(const char* action);

}  // namespace shim
