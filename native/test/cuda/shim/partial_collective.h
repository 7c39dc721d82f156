#pragma once

namespace shim {

// Real calls that may wait for a GPU can deadlock while only some of the ranks have started a collective.
void require_no_partial_collective(const char* action);

}  // namespace shim
