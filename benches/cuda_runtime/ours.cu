// The module that the library loads.
#include <device_global.cuh>

#include "globals.h"

#define DECLARE(name) DEVICE_GLOBAL(Value, name);
ALL(DECLARE)
CONSUME(consume)
