// Preloaded into a traced program, so that the tracer hears of an _exit, which runs no exit handlers.
// That is how the workers of Python's multiprocessing end. It needs nothing of CUDA's.
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

void (*slowcase_before_exit)(void);  // tracing.c sets it, in a process that uses the GPU

void _exit(int status) {
    if (slowcase_before_exit) slowcase_before_exit();
    for (;;) syscall(SYS_exit_group, status);
}

void _Exit(int status) {
    _exit(status);
}
