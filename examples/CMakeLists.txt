add_executable(split_rnn split_rnn/text.cpp split_rnn/train.cpp)
target_link_libraries(split_rnn PRIVATE gradwire::gradwire)
# Its time goes to libtorch and gradwire, so optimising it would only slow the build.
target_compile_options(split_rnn PRIVATE -O0 -Wall -Wextra)

add_executable(cpp_server cpp_server/server.cpp)
target_link_libraries(cpp_server PRIVATE gradwire::gradwire)
target_compile_options(cpp_server PRIVATE -O0 -Wall -Wextra)
