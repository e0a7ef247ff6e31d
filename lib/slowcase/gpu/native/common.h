// What tracing.c and inspecting.c share. Each process writes files of its own into one folder.
#define _GNU_SOURCE
#include <cupti_activity.h>
#include <cupti_callbacks.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int slowcase_trace(const char* folder);
int slowcase_inspect(const char* folder, const char* closed_files);

// FOLDER/PID.SUFFIX, which no child inherits.
static inline FILE* open_own(const char* folder, const char* suffix) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d.%s", folder, getpid(), suffix);
    return fopen(path, "we");
}
