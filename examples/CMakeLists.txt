# Builds against an installed kvsieve: cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=<prefix>
cmake_minimum_required(VERSION 3.26)
project(kvsieve_examples LANGUAGES CXX)

find_package(kvsieve 0.1 CONFIG REQUIRED)

add_executable(pick_keys pick_keys.cpp)
target_link_libraries(pick_keys PRIVATE kvsieve::kvsieve)
