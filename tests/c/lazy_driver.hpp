// A driver that is as unhelpful as the rules allow. Work runs only when the host waits for it, and
// then the newest first, so any order that was not asked for comes out wrong. Fresh memory is dirty.
#ifndef LAZY_DRIVER_HPP
#define LAZY_DRIVER_HPP

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace lazy {

struct Work {
    std::vector<std::shared_ptr<Work>> after;
    std::function<void()> body;
    bool done = false;

    void run() {
        for (; !after.empty(); after.pop_back()) after.back()->run();
        if (!done && body) body();
        done = true;
    }
};

using Event = std::shared_ptr<Work>;

struct Queue {
    bool in_order = true;
    std::vector<Event> barriers, all;

    Event submit(std::function<void()> body) {
        Event work(new Work{barriers, std::move(body)});
        if (in_order) barriers = {work};
        all.push_back(work);
        return work;
    }
    Event marker() {
        Event work(new Work{all, nullptr});
        work->after.insert(work->after.end(), barriers.begin(), barriers.end());
        all = {work};
        return work;
    }
};

// Each variable is a pointer slot or a value, as its user likes.
using Module = std::map<std::string, uint64_t>;

}  // namespace lazy

#endif
