find_package(Threads REQUIRED)
find_package(Protobuf REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(fmt REQUIRED)
find_package(glog REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(CLI11 REQUIRED)

# For libraries that ship no usable CMake package.
function(sortie_import name header)
  find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
  add_library(${name} INTERFACE IMPORTED)
  target_include_directories(${name} INTERFACE ${${name}_INCLUDE_DIR})
  foreach(library ${ARGN})
    find_library(${library}_LIBRARY ${library} REQUIRED)
    target_link_libraries(${name} INTERFACE ${${library}_LIBRARY})
  endforeach()
endfunction()

sortie_import(CAF caf/all.hpp caf_io caf_core)
sortie_import(Gloo gloo/context.h gloo)
sortie_import(xxHash xxhash.h xxhash)

# Loaded at run time, not linked: see runtime/cpu/blas.h.
sortie_import(OpenBLAS cblas.h)
find_library(openblas_LIBRARY openblas REQUIRED)
target_link_libraries(OpenBLAS INTERFACE ${CMAKE_DL_LIBS})
set_source_files_properties(runtime/cpu/blas.cc PROPERTIES
                            COMPILE_DEFINITIONS SORTIE_OPENBLAS_PATH="${openblas_LIBRARY}")
