/* Prepare, exclusive use, hooks, the handle cache, reports, threads and forks. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fixture.h"

static void on_a_thread(void* (*body)(void*), void* argument) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, body, argument) && !pthread_join(thread, NULL));
}

static void* end_what_another_began(void* unused) {
    CHECK(!*dg_error_message());
    FAILS(DG_INVALID_ARGUMENT, dg_prepare_end(queue));
    FAILS(DG_INVALID_ARGUMENT, dg_exclusive_end(queue));
    return unused;
}

static void a_section_belongs_to_its_thread(void) {
    const dg_global* globals[] = {counter};
    for (int i = 0; i < 8; i++) OK(dg_prepare_begin(queue, image, NULL));
    FAILS(DG_LIMIT_EXCEEDED, dg_prepare_begin(queue, image, NULL));
    OK(dg_exclusive_begin(queue, globals, 1));
    FAILS(DG_WOULD_DEADLOCK, dg_exclusive_begin(queue, globals, 1));
    on_a_thread(end_what_another_began, NULL);
    SAID("nested");
    OK(dg_exclusive_end(queue));
    FAILS(DG_WOULD_DEADLOCK, dg_context_teardown(context));
    FAILS(DG_WOULD_DEADLOCK, dg_image_unload(image));
    for (int i = 0; i < 8; i++) OK(dg_prepare_end(queue));
    FAILS(DG_INVALID_ARGUMENT, dg_prepare_end(queue));
}

static void prepares_end_in_any_order(void) {
    dg_queue* other;
    OK(dg_queue_create(context, 1, &other));
    OK(dg_prepare_begin(queue, image, NULL));
    OK(dg_prepare_begin(other, image, NULL));
    OK(dg_prepare_end(queue));
    FAILS(DG_INVALID_ARGUMENT, dg_prepare_end(queue));
    FAILS(DG_WOULD_DEADLOCK, dg_image_unload(image));
    OK(dg_prepare_end(other));
    dg_queue_release(other);
}

static void* begin_and_leave(void* on) {
    OK(dg_prepare_begin(on, image, NULL));
    OK(dg_exclusive_begin(on, (const dg_global*[]){counter}, 1));
    return NULL;
}

static void thread_exit_and_release_end_sections(void) {
    dg_queue* brief;
    on_a_thread(begin_and_leave, queue);
    OK(dg_queue_create(context, 0, &brief));
    begin_and_leave(brief);
    dg_queue_release(brief);
    CHECK(read_int(queue, counter, 0) == 40);
    OK(dg_image_unload(image));
}

static void* set_launch_and_read(void* mine) {
    enum { ROUNDS = 50 };
    int seen[ROUNDS];
    dg_queue* own;
    OK(dg_queue_create(context, 0, &own));
    for (int round = 0; round < ROUNDS; round++) {
        OK(dg_exclusive_begin(own, (const dg_global*[]){counter}, 1));
        OK(dg_write(own, counter, 0, mine, sizeof(int), NULL));
        OK(launch_add(own, image, round));
        OK(dg_read_async(own, counter, 0, &seen[round], sizeof(int), NULL));
        OK(dg_exclusive_end(own));
    }
    OK(dg_queue_synchronize(own));
    for (int round = 0; round < ROUNDS; round++) CHECK(seen[round] == *(int*)mine + round);
    dg_queue_release(own);
    return NULL;
}

static void exclusive_uses_see_their_own_values(void) {
    int values[] = {1000, 2000, 3000, 4000};
    pthread_t threads[COUNT(values)];
    for (size_t i = 0; i < COUNT(values); i++)
        CHECK(!pthread_create(&threads[i], NULL, set_launch_and_read, &values[i]));
    for (size_t i = 0; i < COUNT(values); i++) pthread_join(threads[i], NULL);
}

static char hook_log[16];

static dg_status log_hook(void* letter, const dg_context* lent) {
    CHECK(report_of(lent).instances == 1 && read_int(queue, counter, 0) == 41);
    strcat(hook_log, letter);
    return strcmp(letter, "c") ? DG_OK : dg_fail(DG_DRIVER, 77, "c went wrong");
}

static void log_cleanup(void* letter) {
    (void)letter;
    strcat(hook_log, ".");
}

static void hooks_run_once_in_reverse(void) {
    uint64_t id;
    bool removed;
    OK(launch_add(queue, image, 1));
    OK(dg_context_on_teardown(context, log_hook, log_cleanup, "a", NULL));
    OK(dg_context_on_teardown(context, log_hook, log_cleanup, "b", &id));
    OK(dg_context_on_teardown(context, log_hook, NULL, "c", NULL));
    OK(dg_context_remove_hook(context, id, &removed));
    CHECK(removed);
    OK(dg_context_remove_hook(context, id, &removed));
    CHECK(!removed);
    FAILS(DG_DRIVER, dg_context_teardown(context));
    SAID("c went wrong");
    CHECK(dg_error_driver_code() == 77);
    OK(dg_context_teardown(context));
    FAILS(DG_TORN_DOWN, dg_context_on_teardown(context, log_hook, log_cleanup, "d", NULL));
    FAILS(DG_TORN_DOWN, launch_add(queue, image, 1));
    CHECK(!strcmp(hook_log, ".ca.."));
}

static dg_status return_this(void* status) { return *(dg_status*)status; }

static void a_callback_never_gets_an_older_message(void) {
    dg_fail(DG_NOT_FOUND, 5, "an older failure");
    FAILS(DG_NOT_FOUND, dg_context_scope(context, return_this, &(dg_status){DG_NOT_FOUND}));
    CHECK(!strstr(dg_error_message(), "older") && dg_error_driver_code() == 0);
    FAILS(DG_DRIVER, dg_context_scope(context, return_this, &(dg_status){-30}));
    CHECK(dg_error_driver_code() == -30);
}

static void* end_lease(void* lease) {
    dg_lease_release(lease);
    return NULL;
}

static void handles_are_reused_and_destroyed_once(void) {
    handle_counts counts = {0};
    dg_handle_kind kind = {&counts, create_handle, bind_handle, destroy_handle, 0};
    dg_cache *cache, *same;
    dg_lease first, second, third;
    void* native;
    OK(dg_context_cache(context, &counts, &kind, 2, &cache));
    OK(dg_context_cache(context, &counts, &kind, 2, &same));
    OK(dg_cache_lease(same, queue, 0, &first));
    on_a_thread(end_lease, &first);
    OK(dg_cache_lease(cache, queue, 0, &first));
    OK(dg_queue_native(queue, &native));
    CHECK(*(void**)first.handle == native && counts.created == 1 && counts.bound == 1);
    OK(dg_cache_lease(cache, queue, 0, &second));
    FAILS(DG_EXHAUSTED, dg_cache_lease(cache, queue, 1, &third));
    OK(dg_lease_run(&second, do_nothing, NULL));
    dg_lease_release(&first);
    dg_lease_release(&first);
    OK(dg_context_teardown(context));
    FAILS(DG_TORN_DOWN, dg_lease_run(&second, do_nothing, NULL));
    CHECK(counts.destroyed == 1);
    dg_lease_release(&second);
    CHECK(counts.destroyed == 2 && report_of(context).handles_created == 2);
    dg_cache_release(cache);
    dg_cache_release(same);
}

static void make_ready_shows_in_the_report(void) {
    char text[512], cut[5];
    size_t length, devices;
    dg_event* pending;
    OK(dg_context_device_count(context, &devices));
    OK(dg_context_reserve_queues(context, 1, 3));
    OK(dg_context_make_ready(context));
    OK(dg_prepare_begin(queue, image, &pending));
    OK(dg_prepare_end(queue));
    OK(dg_context_reserve_events(context, 9));
    dg_report report = report_of(context);
    CHECK(devices == 2 && !pending && report.instances == 4 && report.instance_bytes == 40);
    CHECK(report.queues_in_use == 1 && report.queues_pooled >= 3 && report.events_pooled >= 9);
    OK(dg_context_report_text(context, text, sizeof text, NULL));
    OK(dg_context_report_text(context, cut, sizeof cut, &length));
    CHECK(strstr(text, "\"table\" on device 1") && length == strlen(text) && !strcmp(cut, "host"));
}

static void a_forked_child_gets_errors(void) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        FAILS(DG_FORKED, launch_add(queue, image, 1));
        FAILS(DG_FORKED, dg_context_teardown(context));
        dg_queue_release(queue);
        dg_image_release(image);
        dg_context_release(context);
        execlp("true", "true", (char*)NULL);
        abort();
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

/* Runtimes tear down in static destructors, after the thread's own have run. */
static void at_exit(void) {
    run_case(thread_exit_and_release_end_sections);
    FAILS(DG_INVALID_ARGUMENT, dg_event_wait(NULL));
    SAID("`event` is null");
}

int main(void) {
    run_case(a_section_belongs_to_its_thread);
    run_case(prepares_end_in_any_order);
    run_case(thread_exit_and_release_end_sections);
    run_case(exclusive_uses_see_their_own_values);
    run_case(hooks_run_once_in_reverse);
    run_case(a_callback_never_gets_an_older_message);
    run_case(handles_are_reused_and_destroyed_once);
    run_case(make_ready_shows_in_the_report);
    run_case(a_forked_child_gets_errors);
    atexit(at_exit);
}
