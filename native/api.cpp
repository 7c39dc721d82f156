// The C ABI: keeps steps in order, and turns exceptions into statuses.
#include <cstdio>
#include <deque>
#include <new>

#include "graph/ranks.h"
#include "graph/require.h"
#include "llmbench.h"

struct lb_engine {
  lb_engine(const lb_settings& settings, const lb_model* models) : ranks(settings, models) {}

  lb::Ranks ranks;
  lb::Step step;
  int previous_samples = 0;
  bool awaits_bitmasks = false;
  std::deque<int> uncollected_result_counts;
};

namespace {

thread_local char last_error[256];

template <class Call>
int32_t guarded(Call&& call) noexcept {
  const auto fail = [](lb_status status, const char* message) {
    std::snprintf(last_error, sizeof last_error, "%s", message);
    return status;
  };
  try {
    call();
    return LB_OK;
  } catch (const std::invalid_argument& error) {
    return fail(LB_BAD_ARGUMENT, error.what());
  } catch (const lb::OutOfMemory& error) {
    return fail(LB_OUT_OF_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return fail(LB_OUT_OF_MEMORY, "the system refused to give more memory");
  } catch (const std::exception& error) {
    return fail(LB_FAILED, error.what());
  }
}

}  // namespace

int32_t lb_abi_version(void) { return LB_ABI_VERSION; }

const char* lb_last_error(void) { return last_error; }

const char* lb_kernels(void) { return lb::kernel_name(); }

int32_t lb_free_memory(int32_t ranks, double* bytes) {
  return guarded([&] {
    lb::require(bytes, "an argument is null");
    *bytes = lb::free_device_memory(ranks);
  });
}

int32_t lb_self_check(int32_t dtype, int32_t head_size) {
  return guarded([&] { lb::check_device(dtype, head_size); });
}

int32_t lb_create(const lb_settings* settings, const lb_model* models, lb_engine** engine) {
  return guarded([&] {
    lb::require(settings && models && engine, "an argument is null");
    *engine = new lb_engine(*settings, models);
  });
}

int32_t lb_read_file(lb_engine* engine, int32_t descriptor, int64_t offset, void* data, int64_t size) {
  return guarded([&] {
    lb::require(engine && (data || size == 0) && offset >= 0 && size >= 0, "an argument is null or negative");
    lb::require(
        lb::read_file(*engine->ranks.first().backend, descriptor, offset, static_cast<char*>(data), size_t(size)),
        "the file ends too soon");
  });
}

int32_t lb_write_weight(lb_engine* engine, const lb_slab* slab, const void* data) {
  return guarded([&] {
    lb::require(engine && slab && data, "an argument is null");
    engine->ranks.each([&](lb::Rank& rank) { rank.model.weights().write(*slab, data); });
  });
}

int32_t lb_write_packed_weight(lb_engine* engine, const lb_slab* slab, const lb_packed* packed) {
  return guarded([&] {
    lb::require(engine && slab && packed, "an argument is null");
    engine->ranks.each([&](lb::Rank& rank) { rank.model.weights().write(*slab, *packed); });
  });
}

int32_t lb_allocate_cache(lb_engine* engine, int32_t block_count, int32_t state_slots) {
  return guarded([&] {
    lb::require(engine && engine->ranks.first().config.block_count == 0,
                "the engine is null, or has its cache already");
    lb::require(block_count > 0, "the cache has no blocks");
    lb::require(state_slots >= 0 && (state_slots > 0) == (engine->ranks.first().config.state.layer_count > 0),
                "the model has recurrent state and no slot for it, or slots and no state");
    engine->ranks.each([&](lb::Rank& rank) {
      rank.config.state_slots = state_slots;
      rank.backend->allocate_cache(block_count);
      rank.config.block_count = block_count;
    });
    engine->ranks.each([](lb::Rank& rank) { rank.model.capture_cuda_graphs(); });
  });
}

int32_t lb_submit(lb_engine* engine, const lb_step* step, int32_t* heartbeat) {
  return guarded([&] {
    lb::require(engine && step, "an argument is null");
    lb::require(engine->uncollected_result_counts.size() < LB_MAX_STEPS_IN_FLIGHT, "too many steps are uncollected");
    lb::require(!engine->awaits_bitmasks, "the last step is waiting for its bitmasks");
    const lb::Rank& first = engine->ranks.first();
    lb::require(first.config.block_count > 0, "a step was submitted before the cache was allocated");
    engine->step.read(*step, first.config, first.model.decoder_inputs(), engine->previous_samples,
                      first.model.encoder_inputs());
    const bool awaits_bitmasks = engine->step.awaits_bitmasks();
    try {
      // Beginning may allocate, which can wait for every GPU, so no rank may be waiting for another by then.
      engine->ranks.each([&](lb::Rank& rank) { rank.model.begin(engine->step); });
      engine->ranks.each([&](lb::Rank& rank) {
        rank.model.forward(heartbeat);
        if (!awaits_bitmasks) rank.model.sample();
      });
    } catch (...) {
      if (step->encoder_work_count > 0) engine->step.abandon_piece();
      throw;
    }
    engine->awaits_bitmasks = awaits_bitmasks;
    engine->previous_samples = step->sample_count;
    engine->uncollected_result_counts.push_back(engine->step.result_count);
  });
}

int32_t lb_sample(lb_engine* engine, const uint32_t* bitmasks) {
  return guarded([&] {
    lb::require(engine && bitmasks, "an argument is null");
    lb::require(engine->awaits_bitmasks, "no step is waiting for bitmasks");
    engine->step.set_bitmasks(bitmasks, engine->ranks.first().config);
    engine->ranks.each([](lb::Rank& rank) { rank.model.sample(); });
    engine->awaits_bitmasks = false;
  });
}

int32_t lb_collect(lb_engine* engine, lb_token_value* results, int32_t capacity, double* busy_ms) {
  return guarded([&] {
    lb::require(engine && busy_ms, "an argument is null");
    lb::require(engine->uncollected_result_counts.size() > size_t(engine->awaits_bitmasks),
                "no step is waiting to be collected");
    lb::require(capacity >= engine->uncollected_result_counts.front(), "the results do not fit");
    engine->uncollected_result_counts.pop_front();
    engine->ranks.each([&](lb::Rank& rank) {
      const double milliseconds = rank.backend->collect(results);
      if (rank.config.rank == 0) *busy_ms = milliseconds;
    });
  });
}

void lb_destroy(lb_engine* engine) { delete engine; }
