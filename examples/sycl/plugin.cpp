#include "globals.hpp"

static device_global<int> step{100};

void add_step(tiny::queue& queue, const tiny::events& after, tiny::event& done) {
    done = queue.single_task<class AddStep>(after, [] {
        counter.get() += step;
        step.get() *= 2;
    });
}
