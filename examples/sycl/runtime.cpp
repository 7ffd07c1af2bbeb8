// All that the runtime does for device globals.
#include "runtime.hpp"

#include "driver.hpp"

namespace tiny {
namespace {

// Never destroyed, because DPC++'s static constructors and destructors come in no fixed order.
const dg::dpcpp& get_globals() {
    static const dg::dpcpp* globals = new dg::dpcpp(dg_registry_default());
    return *globals;
}

// Members end last to first: the images, the attachment, and then the native context.
struct context {
    std::unique_ptr<driver> native;
    dg::attachment attached{native->attach()};
    dg::dpcpp_programs programs = native->create_programs(get_globals(), attached);
};

std::vector<void*> list_native(const events& after) {
    std::vector<void*> natives;
    for (const event& each : after) natives.push_back(each.native);
    return natives;
}

}  // namespace

struct basic_queue::state {
    std::shared_ptr<context> owner;
    bool in_order;
    dg::queue queue = owner->native->create_queue(owner->attached, in_order);

    dg::global find(global_reference global) const {
        return owner->programs.find(global.object, global.size, global.alignment,
                                    global.image_scope);
    }
    event wrap(dg::event done) const {
        auto shared = std::make_shared<dg::event>(std::move(done));
        return {shared->native(), [shared] { shared->wait(); }};
    }
};

basic_queue::basic_queue(const std::string& driver, bool in_order)
    : state_(new state{std::shared_ptr<context>(new context{create_driver(driver)}), in_order}) {}
basic_queue::basic_queue(const basic_queue& other, bool in_order)
    : state_(new state{other.state_->owner, in_order}) {}
basic_queue::~basic_queue() = default;

event basic_queue::write(global_reference to, size_t offset, const void* source, size_t size,
                         const events& after) {
    dg::event done;
    dg::write_after(state_->queue, list_native(after), state_->find(to).get(), offset, source, size,
                    &done);
    return state_->wrap(std::move(done));
}

event basic_queue::read(global_reference from, size_t offset, void* destination, size_t size,
                        const events& after) {
    dg::event done;
    dg::read_after(state_->queue, list_native(after), state_->find(from).get(), offset, destination,
                   size, &done);
    return state_->wrap(std::move(done));
}

event basic_queue::launch(const char* kernel, std::vector<argument> arguments,
                          const events& after) {
    dg_dpcpp_binary binary;
    dg::image image = state_->owner->programs.find_kernel(kernel, &binary);
    remove_unused_arguments(binary, kernel, arguments);
    std::vector<void*> wait_list = list_native(after);
    // Adds the initialisation to the wait list, if it is pending.
    dg::prepared ready(state_->queue, image, wait_list);
    return state_->owner->native->launch(state_->queue.native(), image.native(), kernel, arguments,
                                         wait_list);
}

user_event basic_queue::create_user_event() { return state_->owner->native->create_user_event(); }
size_t basic_queue::count_programs() const { return state_->owner->attached.report().modules; }

}  // namespace tiny

// The three calls that DPC++ compiles into every program and plugin.
extern "C" void __sycl_register_lib(void* library) {
    tiny::get_globals().register_library(library);
}
extern "C" void __sycl_unregister_lib(void* library) {
    tiny::get_globals().unregister_library(library);
}

namespace sycl {
inline namespace _V1 {
namespace detail::device_global_map {
void add(const void* object, const char* id) { tiny::get_globals().add(object, id); }
}  // namespace detail::device_global_map
}  // namespace _V1
}  // namespace sycl
