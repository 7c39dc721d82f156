#pragma once

#include "model/step.h"

namespace lb::reference {

// The chosen token, then the likeliest ones if the order asks for them. Every filter works on a full sort.
std::vector<lb_token_value> sample(const std::vector<float>& logits, const Order& order, int last_token);

}  // namespace lb::reference
