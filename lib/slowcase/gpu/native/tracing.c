// Writes a process's GPU work and API calls as lines of fields, which gpu/injection.py reads.
#include "common.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <time.h>

enum { BUFFER_BYTES = 4 << 20, NAME_SLOTS = 1 << 16, FINISHING_SECONDS = 5 };
static FILE* out;
static pid_t owner;
static sem_t is_ending, has_finished;
static volatile sig_atomic_t is_terminated;

// A kernel's name can run to kilobytes, so it is written once, and then known by its hash.
static unsigned long long name_of(const char* name) {
    static unsigned long long written[NAME_SLOTS];
    unsigned long long hash = 14695981039346656037ull;
    for (const char* letter = name; *letter; letter++) hash = (hash ^ *letter) * 1099511628211ull;
    if (written[hash % NAME_SLOTS] != hash) fprintf(out, "name\t%llu\t%s\n", hash, name);
    return written[hash % NAME_SLOTS] = hash;
}

static void write_call(const CUpti_ActivityAPI* call) {
    static const char* kept[] = {"Launch", "Memcpy", "Memset", "Synchronize",
                                 "alloc",  "Alloc",  "Free",   "Load"};
    const char* name = "";
    int is_driver = call->kind == CUPTI_ACTIVITY_KIND_DRIVER;
    cuptiGetCallbackName(is_driver ? CUPTI_CB_DOMAIN_DRIVER_API : CUPTI_CB_DOMAIN_RUNTIME_API, call->cbid,
                         &name);
    for (size_t word = 0; name && word < sizeof kept / sizeof *kept; word++) {
        if (!strstr(name, kept[word])) continue;
        fprintf(out, "call\t%u\t%lu\t%lu\t%llu\t%u\n", call->correlationId, call->start, call->end,
                name_of(name), call->threadId);
        return;
    }
}

// Later versions of each record begin with the fields of the version named here.
static void write_record(const CUpti_Activity* record) {
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
        const CUpti_ActivityKernel9* k = (const void*)record;
        fprintf(out, "kernel\t%u\t%lu\t%lu\t%u\t%u\t%llu\t%lld\t%d\t%d\t%d\n", k->correlationId, k->start,
                k->end, k->streamId, k->deviceId, name_of(k->name ? k->name : ""),
                1ll * k->gridX * k->gridY * k->gridZ, k->blockX * k->blockY * k->blockZ,
                k->registersPerThread, k->staticSharedMemory + k->dynamicSharedMemory);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
        const CUpti_ActivityMemcpy5* c = (const void*)record;
        fprintf(out, "copy\t%u\t%lu\t%lu\t%u\t%u\t%lu\t%d\t%d\t%d\n", c->correlationId, c->start, c->end,
                c->streamId, c->deviceId, c->bytes, c->copyKind, c->srcKind, c->dstKind);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY2) {  // between two GPUs
        const CUpti_ActivityMemcpyPtoP4* c = (const void*)record;
        fprintf(out, "copy\t%u\t%lu\t%lu\t%u\t%u\t%lu\t%d\t%d\t%d\n", c->correlationId, c->start, c->end,
                c->streamId, c->deviceId, c->bytes, c->copyKind, c->srcKind, c->dstKind);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
        const CUpti_ActivityMemset4* f = (const void*)record;
        fprintf(out, "fill\t%u\t%lu\t%lu\t%u\t%u\t%lu\n", f->correlationId, f->start, f->end, f->streamId,
                f->deviceId, f->bytes);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_DEVICE) {
        const CUpti_ActivityDevice4* d = (const void*)record;
        fprintf(out, "card\t%u\t%llu\t%u\t%u\t%u\t%u\t%u\t%u\t%u\t%lu\n", d->id, name_of(d->name),
                d->computeCapabilityMajor, d->computeCapabilityMinor, d->numMultiprocessors,
                d->maxWarpsPerMultiprocessor, d->maxRegistersPerMultiprocessor,
                d->maxSharedMemoryPerMultiprocessor, d->coreClockRate, d->globalMemoryBandwidth);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_RUNTIME || record->kind == CUPTI_ACTIVITY_KIND_DRIVER) {
        write_call((const void*)record);
    }
}

static void give_buffer(uint8_t** buffer, size_t* size, size_t* most_records) {
    *buffer = aligned_alloc(8, *size = BUFFER_BYTES);
    *most_records = 0;
}

static void take_buffer(CUcontext context, uint32_t stream, uint8_t* buffer, size_t size, size_t used) {
    size_t dropped = 0;
    flockfile(out);
    for (CUpti_Activity* record = NULL; cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;)
        write_record(record);
    cuptiActivityGetNumDroppedRecords(context, stream, &dropped);
    if (dropped) fprintf(out, "lost\t%zu\n", dropped);
    fflush(out);  // or a forked child would write these lines again
    funlockfile(out);
    free(buffer);
}

static void finish(void) {
    if (getpid() != owner) return;
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    fputs("end\n", out);
    fflush(out);
}

// CUPTI hands a buffer over only when it is full or is asked for, so a process must not end before `finish`.
// _exit and SIGTERM can come in the middle of a call of CUPTI's, so for those it runs in a thread of its own.
static void* finish_on_request(void* unused) {
    while (sem_wait(&is_ending)) continue;
    finish();
    sem_post(&has_finished);
    if (is_terminated) kill(owner, SIGTERM);
    return NULL;
}

static void before_exit(void) {
    if (getpid() != owner) return;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += FINISHING_SECONDS;
    sem_post(&is_ending);
    while (sem_timedwait(&has_finished, &deadline) && errno == EINTR)
        continue;  // a pool terminates its workers as they end
}

// The handler is for one use, so the signal that is sent again ends the process.
static void on_termination(int number) {
    if (getpid() != owner) {
        raise(number);
        return;
    }
    is_terminated = 1;
    sem_post(&is_ending);
}

static void finish_however_it_ends(void) {
    atexit(finish);
    sem_init(&is_ending, 0, 0);
    sem_init(&has_finished, 0, 0);
    // The thread must take none of the program's signals.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const int failed = pthread_create(&thread, NULL, finish_on_request, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failed) return;

    void (**exit_hook)(void) = dlsym(RTLD_DEFAULT, "slowcase_before_exit");  // in exiting.c
    if (exit_hook) *exit_hook = before_exit;
    struct sigaction present, ours = {.sa_handler = on_termination, .sa_flags = SA_RESETHAND | SA_RESTART};
    if (!sigaction(SIGTERM, NULL, &present) && present.sa_handler == SIG_DFL) sigaction(SIGTERM, &ours, NULL);
}

int slowcase_trace(const char* folder) {
    static const CUpti_ActivityKind kinds[] = {
        CUPTI_ACTIVITY_KIND_DEVICE,  CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY,
        CUPTI_ACTIVITY_KIND_MEMSET,  CUPTI_ACTIVITY_KIND_RUNTIME,           CUPTI_ACTIVITY_KIND_DRIVER,
        CUPTI_ACTIVITY_KIND_MEMCPY2,
    };
    if (!(out = open_own(folder, "trace"))) return CUPTI_ERROR_UNKNOWN;
    owner = getpid();
    CUptiResult status = cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
    for (size_t kind = 0; !status && kind < sizeof kinds / sizeof *kinds; kind++)
        status = cuptiActivityEnable(kinds[kind]);
    uint64_t stamp = 0;
    struct timespec now;
    cuptiGetTimestamp(&stamp);
    clock_gettime(CLOCK_MONOTONIC, &now);
    fprintf(out, "begin\t%d\t%lu\t%lld\n", status, stamp, 1000000000ll * now.tv_sec + now.tv_nsec);
    fflush(out);
    finish_however_it_ends();
    return status;
}

// The driver calls this in each process whose CUDA_INJECTION64_PATH names the library.
int InitializeInjection(void) {
    static int has_begun;
    const char *folder = getenv("SLOWCASE_RECORDS"), *closed_files = getenv("SLOWCASE_INSPECT");
    if (!folder || has_begun++) return 1;
    closed_files ? slowcase_inspect(folder, closed_files) : slowcase_trace(folder);
    return 1;  // even so, the program must run
}
