// Globals that differ between the entries of a fatbin.
#include <device_global.cuh>

DEVICE_GLOBAL(int, SAME);
#if __CUDA_ARCH__ >= 900
DEVICE_GLOBAL(int[2], VARYING);
DEVICE_GLOBAL(int, NEWER_ONLY);
#else
DEVICE_GLOBAL(int, VARYING);
#endif
