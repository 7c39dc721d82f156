#pragma once

#include "graph/step.h"

namespace lb::reference {

// The chosen token, then the likeliest ones if the order asks for them. Every filter works on a full sort.
std::vector<lb_token_value> sample(const std::vector<float>& logits, const SampleRequest& request, int last_token);

}  // namespace lb::reference
