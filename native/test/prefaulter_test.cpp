#include "cpu/prefaulter.h"

#include <sys/mman.h>

#include "test/support.h"

using namespace lb::cpu;
using namespace lb::test;

#ifdef MADV_POPULATE_WRITE
TEST(an_idle_engine_faults_in_the_pages_asked_for_and_changes_no_byte) {
  const Pages pages(5 * kHugePage);
  const auto is_resident = [&](size_t page) {
    unsigned char state = 0;
    CHECK(mincore(pages.data() + page * kHugePage, 1, &state) == 0);
    return (state & 1) != 0;
  };
  pages.populate(0, pages.size());
  if (!is_resident(0)) return;  // before Linux 5.14, and under qemu
  pages.data()[2 * kHugePage] = 7;

  IdlePrefaulter prefaulter(pages);
  prefaulter.begin_step();
  prefaulter.end_step(2 * kHugePage, 4 * kHugePage);
  for (int tries = 0; tries < 2000 && !is_resident(3); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  CHECK(is_resident(3) && !is_resident(1) && !is_resident(4));
  CHECK(pages.data()[2 * kHugePage] == 7);
}
#endif
