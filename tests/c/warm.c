/* Counts the calling thread's allocations on the warm paths. It needs glibc. */
#include "fixture.h"

static _Thread_local size_t allocations;

void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* malloc(size_t size) { return allocations++, __libc_malloc(size); }
void* calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
void* realloc(void* old, size_t size) { return allocations++, __libc_realloc(old, size); }

static void warm_calls_allocate_nothing(void) {
    static handle_counts counts;
    dg_handle_kind kind = {&counts, create_handle, bind_handle, destroy_handle, 0};
    dg_declaration keyed = {.name = "keyed", .size = 4, .host_address = &counts};
    dg_write_item writes[] = {{table, 0, &(int){5}, 4}, {counter, 0, &(int){6}, 4}};
    dg_cache* cache;
    size_t before = allocations;
    OK(dg_register(registry, &keyed, NULL));
    CHECK(allocations > before);
    OK(dg_context_cache(context, &counts, &kind, 1, &cache));
    OK(dg_context_make_ready(context));

    for (int round = 0; round < 100; round++) {
        uint64_t address;
        dg_event* pending;
        dg_lease lease;
        if (round == 2) before = allocations;
        OK(dg_global_address(queue, counter, &address));
        OK(dg_global_get_or_allocate(queue, counter, &address));
        OK(dg_resolve(queue, "table", &address));
        OK(dg_resolve_host_address(queue, &counts, &address));
        OK(dg_prepare_begin(queue, image, &pending));
        OK(dg_prepare_end(queue));
        OK(dg_cache_lease(cache, queue, 0, &lease));
        dg_lease_release(&lease);
        OK(dg_write(queue, counter, 0, &round, sizeof round, NULL));
        OK(dg_write_batch(queue, writes, COUNT(writes), NULL));
    }
    CHECK(allocations == before);
    dg_cache_release(cache);
}

int main(void) { run_case(warm_calls_allocate_nothing); }
