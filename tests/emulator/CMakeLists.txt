# sortie_emulator stands in for sortie_gpu: the same host objects and kernel sources, with the
# emulator where CUDA's libraries would be.
find_package(Boost REQUIRED COMPONENTS context)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
sortie_join(sources)

# A source file has one language, so each kernel is compiled as C++ through a file that includes it.
foreach(kernel ${SORTIE_CUDA_KERNELS})
  get_filename_component(name ${kernel} NAME_WE)
  set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/kernels/${name}.cc)
  file(RELATIVE_PATH kernel ${CMAKE_CURRENT_BINARY_DIR}/kernels ${kernel})
  file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"tests/emulator/shim.h\"\n#include \"${kernel}\"\n")
  list(APPEND sources ${wrapper})
endforeach()

# Objects, not an archive: nothing names the libraries' functions, which are found with dlsym.
add_library(sortie_emulator OBJECT ${sources})
set_target_properties(sortie_emulator PROPERTIES CXX_VISIBILITY_PRESET default)
target_link_libraries(sortie_emulator PUBLIC sortie_cuda_host Boost::context)
target_sources(sortie_emulator INTERFACE $<TARGET_OBJECTS:sortie_cuda_host>)
target_compile_definitions(sortie_emulator INTERFACE SORTIE_EMULATED)
# Kernels read floats as vectors, and ask for loops to be unrolled, as nvcc allows.
target_compile_options(sortie_emulator PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas)
target_link_options(sortie_emulator INTERFACE
                    LINKER:--dynamic-list=${CMAKE_CURRENT_SOURCE_DIR}/exported_symbols.txt)

add_executable(sortie-emulated main.cc)
target_link_libraries(sortie-emulated PRIVATE sortie_cli sortie_emulator)
set_target_properties(sortie-emulated PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
