# sortie_join(VARIABLE): replaces the sources of each folder in the list by one file that includes
# them all. Most of a file's time goes to the libraries' headers and templates, which a folder then
# pays for once. So a name in an anonymous namespace must be unique in its folder.
#
# CMake's UNITY_BUILD writes absolute paths, which would keep checkouts from sharing ccache's entries.
function(sortie_join variable)
  if(NOT SORTIE_UNITY)
    return()
  endif()
  set(joined)
  set(alone)
  foreach(source IN LISTS ${variable})
    # Highway includes a file again for each instruction set.
    file(STRINGS ${source} includes_itself REGEX "^#define HWY_TARGET_INCLUDE" LIMIT_COUNT 1)
    get_source_file_property(own_definitions ${source} COMPILE_DEFINITIONS)
    if(includes_itself OR own_definitions)
      list(APPEND alone ${source})
      continue()
    endif()
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    string(REGEX REPLACE "/[^/]*(\\.[a-z]+)$" "\\1" unit ${path})
    string(APPEND text_of_${unit} "#include \"${path}\"\n")
    list(APPEND joined ${unit})
  endforeach()
  list(REMOVE_DUPLICATES joined)
  foreach(unit ${joined})
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/joined/${unit} CONTENT "${text_of_${unit}}")
  endforeach()
  list(TRANSFORM joined PREPEND ${PROJECT_BINARY_DIR}/joined/)
  set(${variable} ${joined} ${alone} PARENT_SCOPE)
endfunction()
