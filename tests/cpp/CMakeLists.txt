find_package(GTest REQUIRED)

file(GLOB simulation_sources CONFIGURE_DEPENDS simulation/*.cpp)
list(FILTER simulation_sources EXCLUDE REGEX "_test\\.cpp$")
add_library(simulation STATIC ${simulation_sources})
target_include_directories(simulation PUBLIC .)
target_link_libraries(simulation PUBLIC gradwire_core)
target_compile_options(simulation PRIVATE -O0)
# These two move every simulated message.
set(hot_sources "${CMAKE_CURRENT_SOURCE_DIR}/simulation/link_end.cpp" "${CMAKE_CURRENT_SOURCE_DIR}/simulation/node.cpp")
set_source_files_properties(${hot_sources} PROPERTIES COMPILE_OPTIONS -O2)
unity_build(simulation EXCEPT ${hot_sources})

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM test_sources ${simulation_sources})
add_executable(gradwire_tests ${test_sources} "${PROJECT_SOURCE_DIR}/examples/split_rnn/text.cpp")
target_include_directories(gradwire_tests PRIVATE . "${PROJECT_SOURCE_DIR}/examples")
target_link_libraries(gradwire_tests PRIVATE simulation gradwire_core fake_accelerator GTest::gtest)
target_compile_options(gradwire_tests PRIVATE -O0) # halves the time to build them
precompile_torch(gradwire_tests <gtest/gtest.h>)
# Each fuzz target defines the same names.
file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/*_target.cpp)
unity_build(gradwire_tests EXCEPT ${fuzz_sources})

# Those that also run on a real accelerator, for `make test-gpu` and `make gpu-kit`.
add_executable(accelerator_tests EXCLUDE_FROM_ALL main.cpp support/team.cpp api/devices_test.cpp
  autograd/gradients_test.cpp device/staging_test.cpp)
target_include_directories(accelerator_tests PRIVATE .)
target_link_libraries(accelerator_tests PRIVATE gradwire_core fake_accelerator GTest::gtest)
target_compile_options(accelerator_tests PRIVATE -O0)
set_target_properties(accelerator_tests PROPERTIES
  UNITY_BUILD ${GRADWIRE_UNITY} EXPORT_COMPILE_COMMANDS OFF)

# A few shards, since each process takes a second to load libtorch.
set(shards 4)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  add_test(NAME Shard${shard} COMMAND gradwire_tests --gtest_brief=1)
  set_tests_properties(Shard${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index}" TIMEOUT 900)
endforeach()

add_test(NAME SplitRnn.TrainsInTwoProcesses
  COMMAND split_rnn "${PROJECT_SOURCE_DIR}/include/gradwire/value.h" 20)
set_tests_properties(SplitRnn.TrainsInTwoProcesses PROPERTIES
  ENVIRONMENT "GRADWIRE_KEY=a key for the C++ tests only" TIMEOUT 600)

if(GRADWIRE_FUZZ)
  foreach(source IN LISTS fuzz_sources)
    string(REGEX REPLACE ".*/(.*)_target\\.cpp" "fuzz_\\1" fuzzer "${source}")
    add_executable(${fuzzer} "${source}" fuzz/entry.cpp)
    target_include_directories(${fuzzer} PRIVATE .)
    target_link_libraries(${fuzzer} PRIVATE gradwire_core)
    target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer LINKER:--as-needed)
  endforeach()
  target_link_libraries(fuzz_messages PRIVATE simulation)
endif()

# The C++ worker of the Python tests' mixed jobs.
add_executable(mixed_peer "${PROJECT_SOURCE_DIR}/tests/python/mixed/peer.cpp")
target_link_libraries(mixed_peer PRIVATE gradwire_core)
target_compile_options(mixed_peer PRIVATE -O0)

# The manual's C++ samples, built as a user's program is.
add_executable(manual_samples "${PROJECT_SOURCE_DIR}/tests/python/manual/samples.cpp")
target_link_libraries(manual_samples PRIVATE gradwire::gradwire)
target_compile_options(manual_samples PRIVATE -O0 -Wall -Wextra)
