get_filename_component(_rankwire_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET rankwire::rankwire)
  add_library(rankwire::rankwire SHARED IMPORTED)
  set_target_properties(rankwire::rankwire PROPERTIES
    IMPORTED_LOCATION "${_rankwire_prefix}/lib/@SONAME@"
    IMPORTED_SONAME "@SONAME@"
    INTERFACE_INCLUDE_DIRECTORIES "${_rankwire_prefix}/include")
endif()

unset(_rankwire_prefix)
