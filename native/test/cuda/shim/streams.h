// Work on a stream happens only once something waits for it, so a missing wait gives wrong results every time.
#pragma once

#include "device.h"

namespace shim {

using Work = std::function<void()>;

// Adds to the stream, or to the graph that it is capturing.
void enqueue(cudaStream_t stream, Work work);
void finish_all_streams();
void require_no_capture(const char* action);

}  // namespace shim
