find_python_package(nanobind nanobind_folder)
find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_folder}/cmake)

file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_engine NB_SUPPRESS_WARNINGS NOMINSIZE ${binding_sources})
target_link_libraries(_engine PRIVATE blockdraft)
target_precompile_headers(_engine REUSE_FROM blockdraft_engine)
install(TARGETS _engine LIBRARY DESTINATION blockdraft COMPONENT python)
