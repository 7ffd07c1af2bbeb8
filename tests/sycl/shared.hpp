// The globals that several files define, and the functions of the other files.
#pragma once

#include "common.hpp"

inline device_global<int> in_two_files{1};
inline device_global<int> in_program_and_plugins{1};
// The program copies to it, and only the plugins' kernels use it.
inline device_global<int> in_plugin_kernels{1};
SYCL_EXTERNAL extern device_global<int> external;

void add_in_second_file(queue& on);
int read_second_static(queue& on);

struct plugin_functions {
    // Adds 1 to each shared global, and to the plugin's own.
    void (*increment)(queue&);
    int (*read_own)(queue&);
    int (*read_plugins_only)(queue&);
    // Writes an image-scope global, doubles it in a kernel, and reads it.
    int (*double_in_image)(queue&, int);
};
