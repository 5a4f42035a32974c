#include "cuda/nvrtc.h"

#include "cuda/driver.h"

#include <dlfcn.h>
#include <stdlib.h>

enum { OPTIONS = 5 };
enum { OUT_OF_MEMORY = 1 }; /* nvrtcResult */

struct Nvrtc {
    int (*nvrtcVersion)(int *major, int *minor);
    const char *(*nvrtcGetErrorString)(int result);
    int (*nvrtcCreateProgram)(void **program, const char *source, const char *name, int headers,
                              const char *const *contents, const char *const *names);
    int (*nvrtcCompileProgram)(void *program, int count, const char *const *options);
    int (*nvrtcGetProgramLogSize)(void *program, size_t *size);
    int (*nvrtcGetProgramLog)(void *program, char *log);
    int (*nvrtcGetCUBINSize)(void *program, size_t *size);
    int (*nvrtcGetCUBIN)(void *program, char *cubin);
    int (*nvrtcDestroyProgram)(void **program);
    const char *options[OPTIONS];
    const char *identity;
};

/* PyTorch has loaded its own copy already, if it is the caller, and the bare name finds that. */
static void *open_library(Arena *arena, int driver_version) {
    const char *chosen = getenv("BALUN_NVRTC");
    void *library = NULL;
    if (chosen && *chosen) {
        library = dlopen(chosen, RTLD_NOW | RTLD_LOCAL);
    } else {
        static const char *const folders[] = {"", "/usr/local/cuda/lib64/"};
        for (int folder = 0; folder < COUNT_OF(folders); folder++)
            for (int major = driver_version / 1000; !library && major >= 12; major--)
                library = dlopen(formatted(arena, "%slibnvrtc.so.%d", folders[folder], major),
                                 RTLD_NOW | RTLD_LOCAL);
    }
    if (!library)
        fail(BALUN_TOOLCHAIN,
             "cannot load NVRTC, CUDA's run-time compiler (%s). Install the CUDA toolkit, or set "
             "BALUN_NVRTC to the path of libnvrtc.so",
             dlerror());
    return library;
}

const Nvrtc *nvrtc_open(Arena *arena, int driver_version, const char *architecture) {
    void *library = open_library(arena, driver_version);
    Nvrtc *nvrtc = NEW(arena, Nvrtc);
    /* Without --fmad=false a product would be fused into a sum that eager rounds separately. */
    *nvrtc =
        (Nvrtc){.options = {formatted(arena, "--gpu-architecture=%s", architecture), "--std=c++17",
                            "--fmad=false", "--diag-suppress=177,550", "--ptxas-options=-v"}};
#define BIND(function) bind_symbol(library, "NVRTC", &nvrtc->function, #function)
    BIND(nvrtcVersion);
    BIND(nvrtcGetErrorString);
    BIND(nvrtcCreateProgram);
    BIND(nvrtcCompileProgram);
    BIND(nvrtcGetProgramLogSize);
    BIND(nvrtcGetProgramLog);
    BIND(nvrtcGetCUBINSize);
    BIND(nvrtcGetCUBIN);
    BIND(nvrtcDestroyProgram);
#undef BIND
    int major = 0, minor = 0;
    nvrtc->nvrtcVersion(&major, &minor);
    Text identity = {.arena = arena};
    text_add(&identity, "NVRTC %d.%d", major, minor);
    for (int i = 0; i < OPTIONS; i++)
        text_add(&identity, " %s", nvrtc->options[i]);
    nvrtc->identity = identity.chars;
    return nvrtc;
}

const char *nvrtc_identity(const Nvrtc *nvrtc) {
    return nvrtc->identity;
}

typedef struct Compilation {
    const Nvrtc *nvrtc;
    void *program;
} Compilation;

static void destroy_program(void *handle) {
    Compilation *compilation = handle;
    compilation->nvrtc->nvrtcDestroyProgram(&compilation->program);
}

static void check(const Nvrtc *nvrtc, int result, const char *log) {
    if (result)
        fail(result == OUT_OF_MEMORY ? BALUN_NO_MEMORY : BALUN_TOOLCHAIN,
             "NVRTC could not compile a kernel (%s): %s", nvrtc->nvrtcGetErrorString(result), log);
}

Cubin nvrtc_compile(const Nvrtc *nvrtc, Arena *arena, const char *source) {
    Arena *compiling = arena_child(arena);
    Compilation *compilation = NEW(compiling, Compilation);
    compilation->nvrtc = nvrtc;
    check(nvrtc,
          nvrtc->nvrtcCreateProgram(&compilation->program, source, "balun.cu", 0, NULL, NULL), "");
    arena_defer(compiling, destroy_program, compilation);
    void *program = compilation->program;

    const int result = nvrtc->nvrtcCompileProgram(program, OPTIONS, nvrtc->options);
    size_t size = 0;
    check(nvrtc, nvrtc->nvrtcGetProgramLogSize(program, &size), "");
    char *log = NEW_ARRAY(arena, char, size + 1);
    check(nvrtc, nvrtc->nvrtcGetProgramLog(program, log), "");
    check(nvrtc, result, log);

    check(nvrtc, nvrtc->nvrtcGetCUBINSize(program, &size), "");
    char *cubin = NEW_ARRAY(arena, char, size);
    check(nvrtc, nvrtc->nvrtcGetCUBIN(program, cubin), "");
    arena_release(compiling);
    return (Cubin){{cubin, size}, log};
}
