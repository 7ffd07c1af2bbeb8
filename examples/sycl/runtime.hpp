// A SYCL runtime in miniature. It stands in for libsycl, and leaves every device global to
// device-global. This half has no SYCL types; queue.hpp adds them.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace tiny {

struct event {
    void* native = nullptr;
    // Blocks until it is complete, and keeps `native` valid.
    std::function<void()> wait;
};

using events = std::vector<event>;

// An event that the host completes.
struct user_event : event {
    std::function<void()> complete;
};

// A device_global<T>, with what its type says.
struct global_reference {
    const void* object;
    size_t size, alignment;
    bool image_scope;
};

struct argument {
    const void* value;
    size_t size;
};

class basic_queue {
  public:
    // Creates a context too. `driver` is "opencl", "callbacks" or "cuda".
    explicit basic_queue(const std::string& driver, bool in_order = false);
    // Creates another queue in the context of `other`.
    basic_queue(const basic_queue& other, bool in_order);
    ~basic_queue();

    event write(global_reference to, size_t offset, const void* source, size_t size,
                const events& after);
    event read(global_reference from, size_t offset, void* destination, size_t size,
               const events& after);
    event launch(const char* kernel, std::vector<argument> arguments, const events& after);
    user_event create_user_event();
    // The number of images that have been built in the context, and not unloaded.
    size_t count_programs() const;

  private:
    struct state;
    std::unique_ptr<state> state_;
};

}  // namespace tiny
