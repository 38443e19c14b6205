/* Runs call tables for emulator.py, one after another, on an emulated Arm CPU.
   A job is the paths of the runner and the kernels, then the runner's arguments. Numbers are int64. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { NUMBER, KERNELS, DATA, RETURNED_DATA };

static void receive(void *to, int64_t size) {
    if (size && !fread(to, size, 1, stdin)) exit(0);
}

static int64_t number(void) {
    int64_t value;
    receive(&value, sizeof value);
    return value;
}

static int64_t in_pages(int64_t size) { return (size + getpagesize() - 1) / getpagesize() * getpagesize(); }

/* Bytes that end where an unreadable page starts. */
static char *fenced(int64_t size) {
    char *start = mmap(0, in_pages(size) + getpagesize(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start, in_pages(size), PROT_READ | PROT_WRITE);
    return start + in_pages(size) - size;
}

static void run_job(void) {
    int64_t kernel_count = number(), count = number(), kinds[count], sizes[count], arguments[count];
    void (*kernels[kernel_count])(int64_t *);
    for (int i = 0; i < kernel_count; i++) {
        char path[4096] = {0};
        receive(path, number());
        kernels[i] = dlsym(dlopen(path, RTLD_NOW), "kernel");
    }
    for (int i = 0; i < count; i++) {
        kinds[i] = number();
        sizes[i] = number();
        arguments[i] = kinds[i] == NUMBER ? sizes[i] : kinds[i] == KERNELS ? (int64_t)(kernels + 1) : (int64_t)fenced(sizes[i]);
        if (kinds[i] >= DATA) receive((char *)arguments[i], sizes[i]);
    }
    kernels[0](arguments);
    for (int i = 0; i < count; i++) {
        char *data = (char *)arguments[i];
        if (kinds[i] == RETURNED_DATA) fwrite(data, sizes[i], 1, stdout);
        if (kinds[i] >= DATA) munmap(data + sizes[i] - in_pages(sizes[i]), in_pages(sizes[i]) + getpagesize());
    }
    fflush(stdout);
}

int main(void) {
    for (;;) run_job();
}
