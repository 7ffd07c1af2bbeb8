# Defines device_global::device_global from installed libraries. DEVICE_GLOBAL_STATIC chooses which.
function(device_global_add_targets include_directory library_directory abi definitions)
  add_library(device_global::device_global INTERFACE IMPORTED GLOBAL)
  target_include_directories(device_global::device_global INTERFACE "${include_directory}")
  # Device code that is loaded as an image has no host pass to take its initialisers from.
  set(is_image "$<OR:$<BOOL:$<TARGET_PROPERTY:CUDA_PTX_COMPILATION>>,$<BOOL:$<TARGET_PROPERTY:CUDA_CUBIN_COMPILATION>>,$<BOOL:$<TARGET_PROPERTY:CUDA_FATBIN_COMPILATION>>>")
  target_compile_definitions(device_global::device_global INTERFACE
    ${definitions} "$<$<NOT:${is_image}>:DEVICE_GLOBAL_HOST_INITIALISERS>")
  target_link_options(device_global::device_global INTERFACE "$<HOST_LINK:LINKER:--undefined=dg_runtime_this_unit>")

  set(nonshared "${library_directory}/libdevice_global_nonshared.a")
  if(DEVICE_GLOBAL_STATIC)
    # A process has one copy of the library: the program's, which it exports to its plugins.
    set(is_program "$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>")
    target_link_libraries(device_global::device_global INTERFACE
      "$<IF:${is_program},${library_directory}/libdevice_global.a,${nonshared}>" dl pthread m)
    target_link_options(device_global::device_global INTERFACE
      "$<${is_program}:$<HOST_LINK:LINKER:--export-dynamic-symbol=dg_*>>")
  else()
    add_library(device_global::shared SHARED IMPORTED GLOBAL)
    set_target_properties(device_global::shared PROPERTIES
      IMPORTED_LOCATION "${library_directory}/libdevice_global.so.${abi}"
      IMPORTED_SONAME "libdevice_global.so.${abi}")
    target_link_libraries(device_global::device_global INTERFACE "${nonshared}" device_global::shared)
  endif()
endfunction()
