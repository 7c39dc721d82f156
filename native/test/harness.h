// Just enough of a test runner that the tests need nothing but a compiler, on any processor.
#pragma once

#include <string>
#include <vector>

namespace lb::test {

bool add_test(const char* name, void (*body)());
void check(bool holds, const char* claim, const char* file, int line);

// Said along with a failure, to name the case in a loop.
void describe_case(const char* format, ...) __attribute__((format(printf, 1, 2)));

// False for different or zero sizes, and for a NaN on either side. The tolerance is relative above 1.
bool close(const std::vector<float>& actual, const std::vector<float>& expected, float tolerance);
bool same_bits(const std::vector<float>& a, const std::vector<float>& b);

}  // namespace lb::test

#define TEST(name)                                                     \
  static void name();                                                  \
  static const bool name##_added = ::lb::test::add_test(#name, &name); \
  static void name()

#define CHECK(...) ::lb::test::check((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
