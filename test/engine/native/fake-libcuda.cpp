// As much of NVIDIA's driver as the probe calls. The environment describes the machine.
#include <cstdio>
#include <cstdlib>

namespace {

constexpr int kInvalidValue = 1, kNotInitialized = 3, kInvalidDevice = 101;
constexpr int kHandle = 7;  // not the ordinal, which a caller must not take it for
bool initialized = false;

long setting(const char* name) { return std::atol(std::getenv(name)); }
int status(int device = kHandle) { return !initialized ? kNotInitialized : device == kHandle ? 0 : kInvalidDevice; }

}  // namespace

extern "C" {

int cuInit(unsigned) {
  initialized = setting("FAKE_STATUS") == 0;
  return int(setting("FAKE_STATUS"));
}

int cuGetErrorString(int, const char** words) {
  *words = "the driver's own words";
  return 0;
}

int cuDriverGetVersion(int* version) {
  *version = int(setting("FAKE_DRIVER"));
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = int(setting("FAKE_DEVICES"));
  return status();
}

int cuDeviceGet(int* device, int ordinal) {
  *device = kHandle + ordinal;
  return status();
}

int cuDeviceGetName(char* name, int length, int device) {
  std::snprintf(name, length, "Fake H100");
  return status(device);
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute != 75 && attribute != 76) return kInvalidValue;
  *value = int(attribute == 75 ? setting("FAKE_CAPABILITY") / 10 : setting("FAKE_CAPABILITY") % 10);
  return status(device);
}

int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  *bytes = size_t(setting("FAKE_BYTES"));
  return status(device);
}
}
