# Defines byway::byway, the shared library, and byway::byway_static.
if(NOT TARGET byway::byway)
  get_filename_component(_byway_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
  get_filename_component(_byway_prefix "${_byway_prefix}/../../.." ABSOLUTE)

  add_library(byway::byway SHARED IMPORTED)
  set_target_properties(byway::byway PROPERTIES
    IMPORTED_LOCATION "${_byway_prefix}/lib/libbyway.so.0"
    IMPORTED_SONAME libbyway.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_byway_prefix}/include")

  add_library(byway::byway_static STATIC IMPORTED)
  set_target_properties(byway::byway_static PROPERTIES
    IMPORTED_LOCATION "${_byway_prefix}/lib/libbyway.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_byway_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;rt;m")

  unset(_byway_prefix)
endif()
