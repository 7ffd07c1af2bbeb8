#include "shared.hpp"

SYCL_EXTERNAL device_global<int> external{30};
static device_global<int> same_name{200};

void add_in_second_file(queue& on) {
    run_kernel<class AddInSecondFile>(on, [] { in_two_files.get() += same_name; });
}

int read_second_static(queue& on) { return read_value(on, same_name); }
