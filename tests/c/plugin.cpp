// A plugin whose statics register themselves when it is loaded, and unregister when it is unloaded.
#include <device_global.hpp>

#include "check.h"

static dg::device_global<int> shared("shared", 0, DG_DECLARE_SHARED);
static dg::device_global<int> own("plugin_own", 10);

// Adds 1 to both globals, and gives the plugin's own.
extern "C" int plugin_run(const dg_context* lent) {
    auto context = dg::make<dg::context>(dg_context_clone, lent);
    auto queue = context.create_queue();
    auto image = dg::make<dg::image>(load_adder, lent, "shared");
    image.kernel("add").launch(queue, ONCE, 1);
    image.kernel("add_to").launch(queue, ONCE, 1, own);
    // The kernels' code is in this plugin, so they must have ended before it goes.
    image.unload();
    return own.read(queue);
}
