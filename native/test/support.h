#pragma once

#include "reference/small_model.h"
#include "test/harness.h"

namespace lb::test {

using reference::greedy_sample, reference::make_vector, reference::start;
using reference::MakeBackend, reference::Random, reference::SmallModel, reference::StepData, reference::Values;
using reference::ModelData, reference::RankModels;

}  // namespace lb::test
