// At a kernel's first launch in each shape: saves its binary, or runs the counting copy that lies ready for it.
#include "common.h"

#include <cupti_driver_cbid.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <pthread.h>
#include <regex.h>

enum { MOST_SEEN = 4096, MOST_FRAMES = 48 };
// The arguments of cuLaunchKernel and cuLaunchKernelEx. CUPTI's header of them needs all of the toolkit's.
typedef struct {
    CUfunction function;
    unsigned grid[3], block[3], shared_bytes;
    CUstream stream;
    void **arguments, **extra;
} Launch;
typedef struct {
    const CUlaunchConfig* config;
    CUfunction function;
    void **arguments, **extra;
} LaunchEx;
typedef struct {
    CUfunction function;
    long long blocks;
    unsigned threads;
} Shape;

static char folder[PATH_MAX / 2];
static regex_t closed;
static CUpti_SubscriberHandle subscriber;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE* out;
static void* driver;
static Shape seen[MOST_SEEN];
static int seen_count;
static __thread int is_inside, awaits_binary;

// The program may have no link to the driver, so it is called by name. cuda.h's macros add a name's version.
#define QUOTED(name) #name
#define DRIVER(name) ((__typeof__(&name))dlsym(driver, QUOTED(name)))
#define TRY(call) \
    if ((status = call)) return status

// The file whose code launches, past CUDA's own libraries. True if NVIDIA's closed code has a part in that.
static int find_launcher(char* path) {
    void* frames[MOST_FRAMES];
    struct link_map *own = NULL, *file;
    Dl_info unused;
    *path = 0;
    for (int count = backtrace(frames, MOST_FRAMES), frame = 0; frame < count; frame++) {
        if (!dladdr1(frames[frame], &unused, (void**)&file, RTLD_DL_LINKMAP)) continue;
        const char *name = file->l_name, *base = basename(name);
        own = own ? own : file;
        if (!regexec(&closed, base, 0, NULL, 0)) return realpath(name, path), 1;
        if (!*path && file != own && !strstr(base, "libcuda") && !strstr(base, "libcupti"))
            realpath(*name ? name : "/proc/self/exe", path);
    }
    return 0;
}

static int is_new(Shape shape) {
    for (int at = 0; at < seen_count; at++)
        if (seen[at].function == shape.function && seen[at].blocks == shape.blocks &&
            seen[at].threads == shape.threads)
            return 0;
    if (seen_count == MOST_SEEN) return 0;
    seen[seen_count++] = shape;
    return 1;
}

// The copy has its own __device__ and __constant__ variables, which may hold sizes and pointers.
static CUresult copy_variable(CUfunction original, CUmodule copy, const char* name) {
    CUresult status;
    CUmodule module;
    CUdeviceptr from, to;
    size_t size;
    if (DRIVER(cuFuncGetModule)(&module,
                                original)) {  // the runtime launches a CUkernel in a CUfunction's place
        TRY(DRIVER(cuKernelGetFunction)(&original, (CUkernel)original));
        TRY(DRIVER(cuFuncGetModule)(&module, original));
    }
    TRY(DRIVER(cuModuleGetGlobal)(&from, &size, module, name));
    TRY(DRIVER(cuModuleGetGlobal)(&to, &size, copy, name));
    return DRIVER(cuMemcpyDtoD)(to, from, size);
}

static CUresult run_copy(const Launch* launch, const char* symbol, CUmodule copy, char* variables,
                         int order) {
    CUresult status;
    CUfunction function;
    CUdeviceptr counts;
    size_t size;
    TRY(DRIVER(cuModuleGetFunction)(&function, copy, symbol));
    DRIVER(cuFuncSetAttribute)(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                               launch->shared_bytes);
    TRY(DRIVER(cuCtxSynchronize)());  // its inputs may come from any stream
    for (char* name; (name = strsep(&variables, " ")) && *name;) {
        int has_initializer = *name == '=';
        if ((status = copy_variable(launch->function, copy, name + has_initializer)) && !has_initializer)
            return status;
    }
    const unsigned *grid = launch->grid, *block = launch->block;
    TRY(DRIVER(cuLaunchKernel)(function, grid[0], grid[1], grid[2], block[0], block[1], block[2],
                               launch->shared_bytes, NULL, launch->arguments, launch->extra));
    TRY(DRIVER(cuCtxSynchronize)());
    TRY(DRIVER(cuModuleGetGlobal)(&counts, &size, copy, "slowcase_counts"));
    char path[PATH_MAX], *held = malloc(size);
    snprintf(path, sizeof path, "%s/%d.counts", folder, order);
    FILE* file = (status = DRIVER(cuMemcpyDtoH)(held, counts, size)) ? NULL : fopen(path, "we");
    if (file) fwrite(held, 1, size, file), fclose(file);
    free(held);
    return status;
}

// Each line of FOLDER/orders is "SYMBOL BLOCKS THREADS VARIABLE...", and its copy is FOLDER/LINE.ptx.
static void follow_orders(const Launch* launch, const char* symbol, Shape shape) {
    char path[PATH_MAX], *line = NULL, *wanted;
    size_t room;
    snprintf(path, sizeof path, "%s/orders", folder);
    FILE* orders = fopen(path, "re");
    int length = asprintf(&wanted, "%s %lld %u ", symbol, shape.blocks, shape.threads);
    for (int order = 0; orders && getline(&line, &room, orders) > 0; order++) {
        snprintf(path, sizeof path, "%s/%d.counts", folder, order);
        if (strncmp(line, wanted, length) || !access(path, F_OK)) continue;
        line[strcspn(line, "\n")] = 0;
        snprintf(path, sizeof path, "%s/%d.ptx", folder, order);
        CUmodule copy;
        CUresult status = DRIVER(cuModuleLoad)(&copy, path);
        if (!status) {
            status = run_copy(launch, symbol, copy, line + length, order);
            DRIVER(cuModuleUnload)(copy);
        }
        const char* error = "";
        if (status) DRIVER(cuGetErrorName)(status, &error), fprintf(out, "failed\t%d\t%s\n", order, error);
    }
    if (orders) fclose(orders);
    free(line), free(wanted);
}

static Launch as_plain_launch(CUpti_CallbackId id, const void* arguments) {
    if (id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel || id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz)
        return *(const Launch*)arguments;
    const LaunchEx* given = arguments;
    const CUlaunchConfig* c = given->config;
    return (Launch){given->function,
                    {c->gridDimX, c->gridDimY, c->gridDimZ},
                    {c->blockDimX, c->blockDimY, c->blockDimZ},
                    c->sharedMemBytes,
                    c->hStream,
                    given->arguments,
                    given->extra};
}

static void before_launch(CUpti_CallbackId id, const CUpti_CallbackData* call) {
    Launch launch = as_plain_launch(id, call->functionParams);
    Shape shape = {launch.function, 1ll * launch.grid[0] * launch.grid[1] * launch.grid[2],
                   launch.block[0] * launch.block[1] * launch.block[2]};
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    if (DRIVER(cuStreamIsCapturing)(launch.stream, &capture) || capture || !call->symbolName ||
        !is_new(shape))
        return;
    char launcher[PATH_MAX];
    int is_closed = find_launcher(launcher);
    fprintf(out, "launch\t%d\t%lld\t%u\t%d\t%s\t%s\n", seen_count, shape.blocks, shape.threads, is_closed,
            call->symbolName, launcher);
    if (!is_closed) follow_orders(&launch, call->symbolName, shape);
    awaits_binary = is_closed ? 0 : seen_count;
}

static void save_binary(const CUpti_ModuleResourceData* module) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d-%u.cubin", folder, getpid(), module->moduleId);
    FILE* file = fopen(path, "wxe");
    if (file) fwrite(module->pCubin, 1, module->cubinSize, file), fclose(file);
    fprintf(out, "binary\t%d\t%s\n", awaits_binary, basename(path));
    awaits_binary = 0;
}

static void on_event(void* unused, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
    if (is_inside) return;
    is_inside = 1;
    if (domain == CUPTI_CB_DOMAIN_RESOURCE) {  // the driver holds its own locks here, so ours is not taken
        if (id == CUPTI_CBID_RESOURCE_MODULE_PROFILED && awaits_binary)
            save_binary(((const CUpti_ResourceData*)data)->resourceDescriptor);
    } else if (((const CUpti_CallbackData*)data)->callbackSite == CUPTI_API_ENTER) {
        pthread_mutex_lock(&lock);
        before_launch(id, data);
        pthread_mutex_unlock(&lock);
    } else {
        awaits_binary = 0;
    }
    is_inside = 0;
}

int slowcase_inspect(const char* into, const char* closed_files) {
    static const CUpti_CallbackId launches[] = {
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz,
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz};
    snprintf(folder, sizeof folder, "%s", into);
    if (!(driver = dlopen("libcuda.so.1", RTLD_LAZY)) || !(out = open_own(folder, "launches")))
        return CUPTI_ERROR_UNKNOWN;
    setlinebuf(out);
    regcomp(&closed, closed_files, REG_EXTENDED | REG_NOSUB);
    seen_count = 0;
    CUptiResult status;
    TRY(cuptiSubscribe(&subscriber, on_event, NULL));
    for (size_t at = 0; at < sizeof launches / sizeof *launches; at++)
        TRY(cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, launches[at]));
    return cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_RESOURCE);
}

// For a process that goes on. A process may have one subscriber, and CUPTI slows each launch until it is detached.
void slowcase_stop_inspecting(void) {
    if (subscriber) cuptiUnsubscribe(subscriber), cuptiFinalize();
    if (out) fclose(out), regfree(&closed);
    subscriber = NULL, out = NULL;
}
