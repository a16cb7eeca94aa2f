# The fuzzer is one more binary of a sanitized build, so it costs no second compilation: the code
# that reads input also counts its branches, in coverage.cc, and libFuzzer reads those counts.
file(GLOB runtimes /usr/lib*/llvm-*/lib/clang/*/lib/linux /usr/lib*/clang/*/lib/linux)
find_library(LIBFUZZER clang_rt.fuzzer-${CMAKE_SYSTEM_PROCESSOR} PATHS ${runtimes} REQUIRED)

set(readers
    graph/loader/*.cc graph/loops/*.cc graph/models/*.cc graph/ops/*.cc graph/passes/*.cc
    graph/planner/cost_model.cc graph/schedules/csv*.cc
    runtime/io/data*.cc runtime/io/safetensors_json.cc runtime/io/safetensors_reader.cc
    runtime/io/delimited*.cc runtime/io/npy.cc runtime/io/token*.cc runtime/io/weights.cc
    base/csv.cc base/text_decoding.cc
    carrier/checkpoint/manifest.cc carrier/control/channel.cc
    cli/rank_environment.cc cli/report/*.cc)
list(TRANSFORM readers PREPEND ${PROJECT_SOURCE_DIR}/)
file(GLOB readers CONFIGURE_DEPENDS ${readers})
set_property(SOURCE ${readers} DIRECTORY ${PROJECT_SOURCE_DIR}
             APPEND PROPERTY COMPILE_OPTIONS -fsanitize-coverage=trace-pc)

# libFuzzer has a function of this name too, which only refuses GCC's kind of coverage.
target_sources(sortie_base PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/coverage.cc)
target_link_options(sortie_base INTERFACE LINKER:--wrap=__sanitizer_cov_trace_pc)

add_executable(fuzz main.cc mutator.cc targets.cc)
target_link_libraries(fuzz PRIVATE sortie::sortie ${LIBFUZZER})
