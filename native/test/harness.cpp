#include "test/harness.h"

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <map>
#include <stdexcept>

#include "llmbench.h"

namespace lb::test {
namespace {

char current_case[256];

std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

}  // namespace

bool add_test(const char* name, void (*body)()) { return tests().emplace(name, body).second; }

void check(bool holds, const char* claim, const char* file, int line) {
  if (!holds) throw std::runtime_error(std::string(file) + ":" + std::to_string(line) + ": " + claim);
}

void describe_case(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(current_case, sizeof current_case, format, arguments);
  va_end(arguments);
}

bool close(const std::vector<float>& actual, const std::vector<float>& expected, float tolerance) {
  return !expected.empty() &&
         std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(), [tolerance](float a, float b) {
           const bool near = std::fabs(a - b) <= tolerance * std::max(1.0f, std::fabs(b));
           if (!near) std::printf("  got %g, expected %g\n", double(a), double(b));
           return near;
         });
}

bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return !a.empty() && a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

}  // namespace lb::test

// Runs the tests whose names contain the argument, or all of them.
int main(int count, char** arguments) {
  using namespace lb::test;
  // A crash or a sticky CUDA error must not lose what was printed before it.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  int ran = 0, failed = 0;
  for (const auto& [name, body] : tests()) {
    if (count > 1 && name.find(arguments[1]) == std::string::npos) continue;
    ++ran;
    current_case[0] = '\0';
    std::printf("run %s\n", name.c_str());
    try {
      body();
    } catch (const std::exception& error) {
      std::printf("FAILED %s (%s)\n  %s\n", name.c_str(), current_case, error.what());
      ++failed;
    }
  }
  std::printf("%s: %d passed, %d failed\n", lb_kernels(), ran - failed, failed);
  return failed > 0 || ran == 0;
}
