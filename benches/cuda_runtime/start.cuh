#ifndef PLAIN
#include <device_global.cuh>
#endif

bool add_launcher(void (*launch)(unsigned long long* sum));
