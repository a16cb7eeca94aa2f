# This folder as a project of its own, on an installed Sortie.
cmake_minimum_required(VERSION 3.22)
project(stream LANGUAGES CXX)

find_package(sortie 0.1 REQUIRED)

add_executable(stream main.cc)
target_link_libraries(stream PRIVATE sortie::sortie)
