cmake_minimum_required(VERSION 3.26)
project(jax_cudnn LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Build requirements are found on the interpreter's path, without importing them.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
  OUTPUT_VARIABLE PYTHON_PATH COMMAND_ERROR_IS_FATAL ANY)
set(IN_WHEELS PATHS ${PYTHON_PATH} NO_DEFAULT_PATH)
find_package(nanobind CONFIG REQUIRED ${IN_WHEELS} PATH_SUFFIXES nanobind/cmake)
find_path(XLA_INCLUDE_DIR xla/ffi/api/ffi.h ${IN_WHEELS} PATH_SUFFIXES jaxlib/include REQUIRED)
find_path(CUDNN_INCLUDE_DIR cudnn.h ${IN_WHEELS} PATH_SUFFIXES nvidia/cudnn/include REQUIRED)
find_library(CUDNN_LIBRARY libcudnn.so.9 ${IN_WHEELS} PATH_SUFFIXES nvidia/cudnn/lib REQUIRED)
find_program(WHEEL_NVCC nvcc ${IN_WHEELS} PATH_SUFFIXES nvidia/cu13/bin)

# Without the nvcc wheel (possible only with --no-build-isolation), CMake looks for a system toolkit.
if(WHEEL_NVCC)
  cmake_path(GET WHEEL_NVCC PARENT_PATH CUDA_BIN)
  cmake_path(GET CUDA_BIN PARENT_PATH CUDA_ROOT)
  set(CMAKE_CUDA_COMPILER "${WHEEL_NVCC}")
  # nvcc looks in lib64/, but the wheels install lib/.
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${CUDA_ROOT}/lib\"")
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Ampere and Ada, Hopper, and both Blackwells. The driver compiles the PTX of 100 for other new GPUs.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100 120-real)
endif()
enable_language(CUDA)
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90(-real)?$" 90a-real) # Only 90a has Hopper's matrix instructions.

file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS cpp/*.cc cpp/*.cu)
nanobind_add_module(_native STABLE_ABI NOMINSIZE ${SOURCES})
set_target_properties(_native PROPERTIES
  CXX_STANDARD 20
  CUDA_STANDARD 20
  CXX_SCAN_FOR_MODULES OFF
  CUDA_VISIBILITY_PRESET hidden
  CUDA_RUNTIME_LIBRARY Static
  INSTALL_RPATH "$ORIGIN/../nvidia/cudnn/lib")
target_compile_options(_native PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_include_directories(_native PRIVATE cpp)
target_include_directories(_native SYSTEM PRIVATE
  "${XLA_INCLUDE_DIR}" "${CUDNN_INCLUDE_DIR}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(_native PRIVATE "${CUDNN_LIBRARY}")
# Keeps the static CUDA runtime's symbols apart from the copy that JAX loads.
target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS _native LIBRARY DESTINATION jax_cudnn)
