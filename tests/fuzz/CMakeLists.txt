# The fuzzer is one more binary of a sanitized build, so it costs no second compilation: the code
# that reads input also counts its branches, in coverage.cc, and libFuzzer reads those counts.
file(GLOB runtimes /usr/lib*/llvm-*/lib/clang/*/lib/linux /usr/lib*/clang/*/lib/linux)
find_library(LIBFUZZER clang_rt.fuzzer-${CMAKE_SYSTEM_PROCESSOR} PATHS ${runtimes} REQUIRED)

# Whole folders, as each is compiled as one.
set(readers)
foreach(folder base graph/load graph/models graph/ops graph/passes graph/planner graph/schedules
               runtime/io carrier/checkpoint carrier/control launch tools/report)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cc)
  if(NOT sources)
    message(SEND_ERROR "${folder} has no readers to fuzz. Have they moved?")
  endif()
  list(APPEND readers ${sources})
endforeach()
sortie_join(readers)
set_property(SOURCE ${readers} DIRECTORY ${PROJECT_SOURCE_DIR}
             APPEND PROPERTY COMPILE_OPTIONS -fsanitize-coverage=trace-pc)

# libFuzzer has a function of this name too, which only refuses GCC's kind of coverage.
target_sources(sortie_base PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/coverage.cc)
target_link_options(sortie_base INTERFACE LINKER:--wrap=__sanitizer_cov_trace_pc)

add_executable(fuzz main.cc mutator.cc targets.cc)
target_link_libraries(fuzz PRIVATE sortie::sortie ${LIBFUZZER})
