/* Assertions and fixtures that the C and C++ clients share. */
#ifndef CHECK_H
#define CHECK_H

#include <device_global.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline void check_that(int holds, const char* what, const char* file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s\n  last error: %s\n", file, line, what, dg_error_message());
    abort();
}

static inline void check_status(dg_status got, dg_status expected, const char* what, const char* file,
                                int line) {
    if (got != expected) fprintf(stderr, "%s, not %s\n", dg_status_name(got), dg_status_name(expected));
    check_that(got == expected, what, file, line);
}

#define CHECK(...) check_that(!!(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
#define FAILS(status, ...) check_status(__VA_ARGS__, status, #__VA_ARGS__, __FILE__, __LINE__)
#define OK(...) FAILS(DG_OK, __VA_ARGS__)
#define SAID(text) CHECK(strstr(dg_error_message(), text))
#define COUNT(array) (sizeof(array) / sizeof *(array))

static const dg_launch_config ONCE = {{1, 1, 1}, {1, 1, 1}, 0, 0};

static inline dg_global* declare(const dg_registry* registry, const char* name, size_t size,
                                 const void* initial) {
    dg_declaration declaration = {name, size, initial, NULL, 0, 0, 0, 0, sizeof declaration};
    dg_global* global = NULL;
    OK(dg_register(registry, &declaration, &global));
    return global;
}

static inline int read_int(const dg_queue* queue, const dg_global* global, size_t index) {
    int value = -1;
    OK(dg_read(queue, global, index * sizeof value, &value, sizeof value));
    return value;
}

static inline dg_report report_of(const dg_context* context) {
    dg_report report;
    OK(dg_context_report(context, &report));
    return report;
}

/* A host kernel that adds its first argument to the int global whose name is `user`; with no name,
 * to the int that its second argument points to. */
static inline dg_status add_kernel(void* user, const dg_host_run* run) {
    uint64_t address = 0;
    int value = 0, more = 0;
    OK(dg_host_run_argument(run, 0, &more, sizeof more));
    OK(user ? dg_host_run_global(run, (const char*)user, &address)
            : dg_host_run_argument(run, 1, &address, sizeof address));
    OK(dg_host_run_read(run, address, &value, sizeof value));
    value += more;
    return dg_host_run_write(run, address, &value, sizeof value);
}

/* Loads a module with the kernels "add", for the int global `name`, and "add_to". */
static inline dg_status load_adder(const dg_context* context, const char* name, dg_image** image) {
    dg_host_global global = {name, sizeof(int), NULL};
    dg_host_kernel kernels[] = {{"add", add_kernel, (void*)name}, {"add_to", add_kernel, NULL}};
    return dg_host_load(context, &global, 1, kernels, COUNT(kernels), image);
}

static inline dg_status launch_add(const dg_queue* queue, const dg_image* image, int more) {
    dg_argument argument = {DG_ARGUMENT_VALUE, &more, sizeof more};
    dg_kernel* kernel = NULL;
    dg_status status = dg_image_kernel(image, "add", &kernel);
    if (status == DG_OK) status = dg_launch(queue, kernel, &ONCE, &argument, 1);
    dg_kernel_release(kernel);
    return status;
}

/* Library handles for the cache. Each is a heap cell that holds its queue. */
typedef struct handle_counts {
    int created, bound, destroyed;
} handle_counts;

static inline dg_status create_handle(void* user, size_t device, void** handle) {
    (void)device;
    ((handle_counts*)user)->created++;
    *handle = calloc(1, sizeof(void*));
    return DG_OK;
}

static inline dg_status bind_handle(void* user, void* handle, void* queue) {
    ((handle_counts*)user)->bound++;
    *(void**)handle = queue;
    return DG_OK;
}

static inline dg_status destroy_handle(void* user, void* handle) {
    ((handle_counts*)user)->destroyed++;
    free(handle);
    return DG_OK;
}

#endif
