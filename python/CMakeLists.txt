find_python_package(nanobind nanobind_folder)
find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_folder}/cmake)

file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_engine NB_SUPPRESS_WARNINGS NOMINSIZE ${binding_sources})
target_link_libraries(_engine PRIVATE blockdraft)
target_precompile_headers(_engine REUSE_FROM blockdraft_engine)
install(TARGETS _engine LIBRARY DESTINATION blockdraft COMPONENT python)

# LibTorch's ABI changes with each series, so blockdraft/engine.py refuses any other than this one.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TORCH_FOLDER}/version.py)
file(STRINGS ${TORCH_FOLDER}/version.py torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+" torch_series "${torch_version}")
file(CONFIGURE OUTPUT torch_series.txt CONTENT "${torch_series}\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/torch_series.txt DESTINATION blockdraft COMPONENT python)
