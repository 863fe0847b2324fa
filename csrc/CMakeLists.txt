# The kernels, as a shared library with a C interface. It needs neither Python nor torch.
cmake_minimum_required(VERSION 3.20)
project(anyreel_kernels LANGUAGES CXX)

include(CheckCXXSourceCompiles)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
find_package(Threads REQUIRED)

# Everything but CPU detection, which the tests replace where they emulate an instruction set.
add_library(kernels OBJECT api.cpp attention/head.cpp attention/job.cpp attention/worker.cpp
    convolution/job.cpp linear/job.cpp rowwise/job.cpp)
target_include_directories(kernels PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(kernels PUBLIC Threads::Threads)
if(MSVC)
    target_compile_options(kernels PRIVATE /Ob3)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
        target_compile_options(kernels PRIVATE /Zc:lambda)
    endif()
else()
    # Callers' CXXFLAGS must not license the compiler to drop NaNs and infinities.
    target_compile_options(kernels PRIVATE -Wall -Wextra -fno-fast-math)
endif()

# Adds isa/<name>.cpp if the compiler, given the flags that follow, accepts a statement that needs it.
function(add_instruction_set name header statement)
    string(TOUPPER "ANYREEL_WITH_${name}" found)
    list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
    set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
    check_cxx_source_compiles("#include <${header}>\nvoid probe(float* p) { ${statement}; }" ${found})
    if(${found})
        target_sources(kernels PRIVATE isa/${name}.cpp)
        target_compile_definitions(kernels PRIVATE ${found})
        set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
    endif()
endfunction()

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    set(avx2 /arch:AVX2)
    set(avx512 /arch:AVX512)
    set(avx512_bf16 /arch:AVX512)
    set(avx512_vnni /arch:AVX512)
else()
    set(avx2 -mavx2 -mfma)
    set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
    set(avx512_bf16 ${avx512} -mavx512bf16)
    set(avx512_vnni ${avx512} -mavx512vnni)
    set(neon_dot -march=armv8.2-a+dotprod)
endif()
# AVX2's products nearly fill the core's front end, so a loop's place and GCC's copies between registers cost time.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND avx2 -falign-loops=64 -frename-registers)
endif()

check_cxx_source_compiles("
    #if !(defined(__x86_64__) || defined(_M_X64)) || defined(_M_ARM64EC)
    #error
    #endif
    int main() {}" ANYREEL_X86)
if(ANYREEL_X86)
    add_instruction_set(avx2 immintrin.h "__m256 a = _mm256_loadu_ps(p), b = _mm256_fmadd_ps(a, a, a)" ${avx2})
    add_instruction_set(avx512 immintrin.h "_mm512_storeu_ps(p, _mm512_set1_ps(*p))" ${avx512})
    add_instruction_set(avx512_bf16 immintrin.h
        "*(__m512*)p = _mm512_dpbf16_ps(*(__m512*)p, *(__m512bh*)p, *(__m512bh*)p)" ${avx512_bf16})
    add_instruction_set(avx2_int8 immintrin.h "*(__m256i*)p = _mm256_abs_epi8(*(__m256i*)p)" ${avx2})
    add_instruction_set(avx512_vnni immintrin.h
        "*(__m512i*)p = _mm512_dpbusd_epi32(*(__m512i*)p, *(__m512i*)p, *(__m512i*)p)" ${avx512_vnni})
    if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND ANYREEL_WITH_AVX512_BF16 AND ANYREEL_WITH_AVX512_VNNI)
        add_instruction_set(amx immintrin.h "__asm__(\"tilerelease\")" ${avx512_bf16} -mavx512vnni)
    endif()
else()
    add_instruction_set(neon arm_neon.h "vst1q_f32(p, vzip1q_f32(vld1q_f32(p), vld1q_f32(p)))")
    add_instruction_set(neon_dot arm_neon.h
        "*(int32x4_t*)p = vdotq_s32(*(int32x4_t*)p, *(int8x16_t*)p, *(int8x16_t*)p)" ${neon_dot})
endif()
if(NOT ANYREEL_WITH_AVX2 AND NOT ANYREEL_WITH_NEON)
    message(FATAL_ERROR "The kernels need a compiler for x86-64 with AVX2, or for 64-bit ARM.")
endif()

# The generator expression keeps multi-configuration generators from adding a folder of their own.
add_library(anyreel MODULE cpu.cpp)
target_link_libraries(anyreel PRIVATE kernels)
set_target_properties(anyreel PROPERTIES
    PREFIX "" OUTPUT_NAME libanyreel LIBRARY_OUTPUT_DIRECTORY "$<1:${CMAKE_BINARY_DIR}/lib>")
