# Generates the protos as sortie/NAME.pb.h.
set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
file(GLOB protos CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/proto/*.proto)

add_library(sortie_protos STATIC)
foreach(proto ${protos})
  get_filename_component(name ${proto} NAME_WE)
  add_custom_command(
    OUTPUT ${generated}/sortie/${name}.pb.cc ${generated}/sortie/${name}.pb.h
    COMMAND protobuf::protoc --proto_path=sortie=${PROJECT_SOURCE_DIR}/proto
            --experimental_allow_proto3_optional --cpp_out=${generated} ${proto}
    DEPENDS ${proto})
  target_sources(sortie_protos PRIVATE ${generated}/sortie/${name}.pb.cc)
endforeach()
target_include_directories(sortie_protos SYSTEM PUBLIC ${generated})
target_link_libraries(sortie_protos PUBLIC protobuf::libprotobuf)
target_compile_options(sortie_protos PRIVATE -w)
