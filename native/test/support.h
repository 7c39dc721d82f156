#pragma once

#include "reference/seeded.h"
#include "test/harness.h"

namespace lb::test {

using reference::greedy_sample, reference::make_vector, reference::random_weights, reference::start;
using reference::MakeBackend, reference::Random, reference::SmallModel, reference::StepData, reference::Values;

}  // namespace lb::test
