{% set NAME = name | upper %}
{{ signature }}, to check and time the model on a device.
   Link it with the object file and run it. It exits with 0 if the outputs equal those of quantkit's engine to the bit. */
#ifndef _WIN32
#define _POSIX_C_SOURCE 200809L
#endif
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "{{ header.name }}"

#ifndef TIMED_MILLISECONDS
#define TIMED_MILLISECONDS 1000
#endif

#ifdef _WIN32
#include <windows.h>
static double milliseconds(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return 1e3 * (double)ticks.QuadPart / (double)frequency.QuadPart;
}
#else
static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}
#endif

static void *allocate(size_t bytes) {
    void *block = malloc(bytes + 1);
    if (!block) {
        puts("FAILED: out of memory.");
        exit(1);
    }
    /* This makes the system supply the pages, which a first call would otherwise wait for. */
    return memset(block, 1, bytes);
}

{% if inputs %}
static uint32_t mixed(uint32_t index) {
    index *= 2654435761u;
    return (index ^ index >> 15) * 2246822519u;
}

{% endif %}
/* One changed bit changes the sum. The sign and payload of a NaN depend on the CPU, so all of them count alike. */
static uint64_t checksum(const void *data, size_t count, size_t size, int is_float) {
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = 0;
        memcpy(&bits, (const char *)data + i * size, size);
        sum += (is_float && (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc00000 : bits) * (2 * i + 1);
    }
    return sum;
}

int main(void) {
    double allocating = milliseconds();
    void *arena = allocate({{ NAME }}_ARENA_BYTES);
{% for side, ports in (("input", inputs), ("output", outputs)) %}
{% for port in ports %}
{% set PORT = NAME ~ "_" ~ side | upper ~ "_" ~ loop.index0 %}
    {{ PORT }}_TYPE *{{ side }}_{{ loop.index0 }} = ({{ PORT }}_TYPE *)allocate({{ PORT }}_BYTES);
{% endfor %}
{% endfor %}
    allocating = milliseconds() - allocating;
{% for port in inputs %}
    for (int32_t i = 0; i < {{ NAME }}_INPUT_{{ loop.index0 }}_COUNT; i++)
        input_{{ loop.index0 }}[i] = {{ input_formulas[loop.index0] }};
{% endfor %}

    double first = 0, best = 0, spent = 0;
    int calls = 0;
    for (; calls < 3 || spent < TIMED_MILLISECONDS; calls++) {
        double start = milliseconds();
        int status = {{ name }}_run(arena
            {%- for port in inputs %}, input_{{ loop.index0 }}{% endfor %}
            {%- for port in outputs %}, output_{{ loop.index0 }}{% endfor %});
        double time = milliseconds() - start;
        if (status) {
            puts("FAILED: this CPU lacks the instruction set {{ cpu }}. Compile with another --cpu.");
            return 1;
        }
        first = calls ? first : time;
        best = calls && best < time ? best : time;
        spent += time;
    }

    int wrong = 0;
{% for port in outputs %}
    if (checksum(output_{{ loop.index0 }}, {{ NAME }}_OUTPUT_{{ loop.index0 }}_COUNT, sizeof *output_{{ loop.index0 }}, {{ (port.dtype == "float32") | int }}) !=
        UINT64_C({{ checksums[loop.index0] }})) {
        puts("FAILED: output {{ loop.index0 }} differs from the engine's.");
        wrong = 1;
    }
{% endfor %}
    if (!wrong)
        puts("The outputs equal the engine's to the bit.");
    printf("First call %.4f ms, best of %d calls %.4f ms, on one thread.\n", first, calls, best);
    printf("Before that, getting fresh memory for the arena and the buffers took %.3f ms.\n", allocating);
    free(arena);
{% for side, ports in (("input", inputs), ("output", outputs)) %}
{% for port in ports %}
    free({{ side }}_{{ loop.index0 }});
{% endfor %}
{% endfor %}
    return wrong;
}
