find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(gradwire_tests ${test_sources} "${PROJECT_SOURCE_DIR}/examples/split_rnn/text.cpp")
target_include_directories(gradwire_tests PRIVATE . "${PROJECT_SOURCE_DIR}/examples")
target_link_libraries(gradwire_tests PRIVATE gradwire gradwire_internal GTest::gtest)
target_compile_options(gradwire_tests PRIVATE -O0) # halves the time to build them
set_source_files_properties(simulation/link_end.cpp simulation/node.cpp PROPERTIES COMPILE_OPTIONS -O2)

gtest_discover_tests(gradwire_tests
  DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120 NO_PRETTY_VALUES PROPERTIES TIMEOUT 600)

add_test(NAME SplitRnn.TrainsInTwoProcesses
  COMMAND split_rnn "${PROJECT_SOURCE_DIR}/include/gradwire/value.h" 20)
set_tests_properties(SplitRnn.TrainsInTwoProcesses PROPERTIES
  ENVIRONMENT "GRADWIRE_KEY=a key for the C++ tests only" TIMEOUT 600)

if(GRADWIRE_FUZZ)
  file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/*_target.cpp)
  foreach(source IN LISTS fuzz_sources)
    string(REGEX REPLACE ".*/(.*)_target\\.cpp" "fuzz_\\1" fuzzer "${source}")
    add_executable(${fuzzer} "${source}" fuzz/entry.cpp)
    target_include_directories(${fuzzer} PRIVATE .)
    target_link_libraries(${fuzzer} PRIVATE gradwire gradwire_internal)
    target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer LINKER:--as-needed)
  endforeach()
  target_sources(fuzz_messages PRIVATE simulation/link_end.cpp simulation/node.cpp)
endif()
