# sortie_room(NAME [USES room...] [LINKS library...])
#
# Makes the folder NAME the library sortie_NAME, and refuses an include of any room that it does
# not use, directly or through another.
function(sortie_room name)
  cmake_parse_arguments(room "" "" "USES;LINKS" ${ARGN})
  set(folder ${PROJECT_SOURCE_DIR}/${name})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc ${folder}/*.h ${folder}/*.cu ${folder}/*.cuh)
  set(compiled ${sources})
  list(FILTER compiled INCLUDE REGEX "\\.cc$")
  list(FILTER compiled EXCLUDE REGEX "/cli/main\\.cc$|/runtime/cuda/")  # these have their own targets

  add_library(sortie_${name} STATIC ${compiled})
  target_include_directories(sortie_${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_compile_features(sortie_${name} PUBLIC cxx_std_20)
  target_link_libraries(sortie_${name} PUBLIC ${room_LINKS})

  set(visible sortie ${name})
  foreach(used ${room_USES})
    target_link_libraries(sortie_${name} PUBLIC sortie_${used})
    get_target_property(visible_there sortie_${used} VISIBLE_ROOMS)
    list(APPEND visible ${visible_there})
  endforeach()
  set_target_properties(sortie_${name} PROPERTIES VISIBLE_ROOMS "${visible}")

  foreach(source ${sources})
    file(STRINGS ${source} includes REGEX "^#include \"")
    foreach(include ${includes})
      string(REGEX REPLACE "^#include \"([^/\"]*).*" "\\1" included ${include})
      if(NOT included IN_LIST visible)
        message(SEND_ERROR "${source}: ${name} may not have ${include}")
      endif()
    endforeach()
  endforeach()
endfunction()
