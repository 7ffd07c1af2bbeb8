// What the program and its plugin share.
#pragma once

#include "queue.hpp"

using tiny::ext::device_global;

inline device_global<int> counter{5};

// Adds the plugin's own `step` to `counter`, and doubles `step`.
extern "C" void add_step(tiny::queue& queue, const tiny::events& after, tiny::event& done);
