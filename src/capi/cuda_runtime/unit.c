// Linked into each program or plugin that includes device_global.cuh, after its own objects. So its
// constructor runs once the CUDA runtime knows all their device code, and its destructor before the
// runtime unloads any.
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HIDDEN __attribute__((visibility("hidden")))

// The library's RawUnit.
struct unit {
    const char *declarations, *declarations_end, *start, *end;
    char state;
};

extern HIDDEN __attribute__((weak)) const char __start_dg_declarations[], __stop_dg_declarations[];
extern HIDDEN const char __ehdr_start[], _end[];
HIDDEN struct unit dg_runtime_this_unit = {__start_dg_declarations, __stop_dg_declarations, __ehdr_start, _end, 0};

void dg_runtime_load_unit(struct unit*);
void dg_runtime_unload_unit(struct unit*);

static void unload_unit(void) { dg_runtime_unload_unit(&dg_runtime_this_unit); }

// A plugin with its own copy of the library would have its own values, and stale constants.
#define NOTE_NAME "device_global"
#ifdef DG_STATIC
__attribute__((used, section(".note." NOTE_NAME), aligned(4))) static const struct {
    ElfW(Nhdr) header;
    char name[16];
} note = {{sizeof(NOTE_NAME), 0, 1}, NOTE_NAME};

// This relocation is a link error in a shared object, and the message has the variable's name.
static void check_linkage(void) {
    static __thread __attribute__((tls_model("local-exec"))) volatile char link_plugins_to_the_shared_library;
    (void)link_plugins_to_the_shared_library;
}
#else
// The first object is the program. If it has the static library or the crate, we must call that.
static int check_program(struct dl_phdr_info* program, size_t size, void* unused) {
    int has_library = 0, has_callee = 0;
    for (const ElfW(Phdr)* segment = program->dlpi_phdr; segment < program->dlpi_phdr + program->dlpi_phnum; ++segment) {
        size_t start = program->dlpi_addr + segment->p_vaddr;
        has_callee |= segment->p_type == PT_LOAD && (size_t)dg_runtime_load_unit - start < segment->p_memsz;
        has_library |= segment->p_type == PT_NOTE && memmem((void*)start, segment->p_memsz, NOTE_NAME, sizeof(NOTE_NAME));
    }
    if (has_library && !has_callee) {
        fputs("device-global: the program and a plugin each have a copy of the library; "
              "link the program with -Wl,--export-dynamic-symbol='dg_*', and in Rust the feature capi\n", stderr);
        abort();
    }
    return (void)size, (void)unused, 1;
}

static void check_linkage(void) { dl_iterate_phdr(check_program, NULL); }
#endif

__attribute__((constructor)) static void load_unit(void) {
    check_linkage();
    dg_runtime_load_unit(&dg_runtime_this_unit);
    atexit(unload_unit);
}
