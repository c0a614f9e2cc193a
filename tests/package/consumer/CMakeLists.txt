# An outside project. The test copies examples/train_mlp.cpp beside this file.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(shardline REQUIRED)
find_package(shardline REQUIRED)  # As when two of a project's dependencies use it.
find_package(fmt QUIET)  # This stops with an error if the package has taken the name fmt::fmt.

add_executable(train_mlp train_mlp.cpp)
target_link_libraries(train_mlp PRIVATE shardline::shardline)
