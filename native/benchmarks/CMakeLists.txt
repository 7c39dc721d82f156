add_executable(limits limits.cpp ../cpu/pages.cpp)
