# Runs during an install. Copies into `destination` the licences of the libraries that `program` and
# `blas` load, and of the files `compiled_in`.
cmake_policy(VERSION 3.22)
cmake_path(ABSOLUTE_PATH destination BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "${program}" MODULES "${blas}"
     RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|dl|m|mvec|pthread|resolv|rt|util)\\.so")

set(paths)
foreach(file IN LISTS libraries compiled_in)
  file(REAL_PATH "${file}" path)
  list(APPEND paths "${path}")
endforeach()
# dpkg may know a file of /usr/lib by its name in /lib.
list(TRANSFORM paths REPLACE "^/usr" "" OUTPUT_VARIABLE short_paths)
execute_process(COMMAND dpkg-query --search ${paths} ${short_paths} OUTPUT_VARIABLE owners ERROR_QUIET)
string(REPLACE "\n" ";" owners "${owners}")

foreach(line IN LISTS owners)
  if(NOT line MATCHES "^([a-z0-9.+-]+)(:[a-z0-9]+)?: (/.*)")
    continue()
  endif()
  set(package ${CMAKE_MATCH_1})
  set(path "${CMAKE_MATCH_3}")
  set(copyright /usr/share/doc/${package}/copyright)
  if(NOT EXISTS ${copyright})
    continue()
  endif()
  list(REMOVE_ITEM paths "${path}" "/usr${path}")
  # Debian's files only name the common licences.
  file(READ ${copyright} text)
  string(REGEX MATCHALL "/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]" common "${text}")
  file(WRITE "$ENV{DESTDIR}${destination}/${package}/copyright" "${text}")
  foreach(license IN LISTS common)
    if(EXISTS ${license})
      file(REAL_PATH ${license} license)
      file(INSTALL ${license} DESTINATION "${destination}/common-licenses" MESSAGE_NEVER)
    endif()
  endforeach()
endforeach()

if(paths)
  list(JOIN paths "\n  " paths)
  message(WARNING "No licence was found for these. Add theirs before you pass the result on:\n  ${paths}")
endif()
