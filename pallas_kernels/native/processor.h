// Which of the builds in `CMakeLists.txt` this processor and its system can run.
#pragma once

#include <cstddef>
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace processor {

// Linux saves the matrix unit's registers only for a process that has asked.
inline bool has_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned BF16_AND_INT8 = 1 << 22 | 1 << 25;
  constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  static const bool granted = [] {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & BF16_AND_INT8) == BF16_AND_INT8 &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
  }();
  return granted;
#else
  return false;
#endif
}

#if defined(__x86_64__)
// Most releases of Clang have no name for it in `__builtin_cpu_supports`.
inline bool has_avx_vnni() {
  constexpr unsigned AVX_VNNI = 1 << 4;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & AVX_VNNI);
}
#endif

inline bool has_arm_dot_product() {
#if defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long DOT_PRODUCT = 1 << 20;  // HWCAP_ASIMDDP, which old headers lack
  return getauxval(AT_HWCAP) & DOT_PRODUCT;
#elif defined(__aarch64__) && defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
#else
  return false;
#endif
}

inline bool runs(std::string_view build) {
#if defined(__x86_64__)
  if (build == "avx2") return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (build == "avxvnni") return runs("avx2") && has_avx_vnni();
  if (build == "avx512")
    return runs("avx2") && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (build == "avx512vnni") return runs("avx512") && __builtin_cpu_supports("avx512vnni");
  if (build == "avx512bf16") return runs("avx512vnni") && __builtin_cpu_supports("avx512bf16");
  if (build == "amx") return runs("avx512bf16") && has_amx();
#endif
  if (build == "dotprod") return has_arm_dot_product();
  return build == "portable";
}

}  // namespace processor
