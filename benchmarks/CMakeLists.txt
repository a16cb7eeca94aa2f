find_package(benchmark REQUIRED)

# One binary for each file.
file(GLOB sources CONFIGURE_DEPENDS *_benchmark.cc)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE sortie_runtime benchmark::benchmark_main)
endforeach()

# Driven by schedules.py.
add_executable(sleeping_sortie sleeping_sortie.cc)
target_link_libraries(sleeping_sortie PRIVATE sortie::sortie)

# Driven by table.py.
add_executable(all_reduce all_reduce.cc)
target_link_libraries(all_reduce PRIVATE sortie_runtime)
