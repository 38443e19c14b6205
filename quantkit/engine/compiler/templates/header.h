{% set NAME = name | upper %}
{% set buffers -%}
{% for port in inputs %}, const {{ port.dtype | c_type }} *input_{{ loop.index0 }}{% endfor -%}
{% for port in outputs %}, {{ port.dtype | c_type }} *output_{{ loop.index0 }}{% endfor -%}
{% endset %}
{% macro described(prefix, port) %}
#define {{ prefix }}_NAME {{ port.name | c_string }}
#define {{ prefix }}_TYPE {{ port.dtype | c_type }}
#define {{ prefix }}_RANK {{ port.shape | length }}
#define {{ prefix }}_SHAPE {{ "{" ~ (port.shape or [1]) | join(", ") ~ "}" }}
#define {{ prefix }}_LAYOUT "{{ port.layout }}"
#define {{ prefix }}_COUNT {{ port.count }}
#define {{ prefix }}_BYTES {{ port.nbytes }}
#define {{ prefix }}_SCALE {{ "%#.9g" | format(port.scale) }}f
#define {{ prefix }}_ZERO_POINT ({{ port.zero_point }})
{% endmacro %}
{{ signature }}, for {{ platform }} with the instruction set {{ cpu }}. */
#ifndef QUANTKIT_{{ name }}_H
#define QUANTKIT_{{ name }}_H

#include <stdint.h>

/* Tensors are dense and row-major. LAYOUT names the axes of an image, and is empty for anything else.
   A real value is SCALE * (stored value - ZERO_POINT). SCALE is 0 if the model has several for the tensor. */
#define {{ NAME }}_INPUTS {{ inputs | length }}
#define {{ NAME }}_OUTPUTS {{ outputs | length }}

{% for port in inputs %}
{{ described(NAME ~ "_INPUT_" ~ loop.index0, port) }}
{% endfor %}
{% for port in outputs %}
{{ described(NAME ~ "_OUTPUT_" ~ loop.index0, port) }}
{% endfor %}
/* Working memory for one call at a time. It may start anywhere and hold anything. */
#define {{ NAME }}_ARENA_BYTES {{ arena_bytes }}

/* A status is 0, or one of these. After an error no output has been written. */
#define {{ NAME }}_ERROR_CPU 1  /* This CPU lacks the instruction set. */
#define {{ NAME }}_ERROR_NULL 2 /* The arena or a buffer is a null pointer. */

/* How many threads can share the work of one call, as set by --threads. */
#define {{ NAME }}_THREADS {{ threads }}

#ifdef __cplusplus
extern "C" {
#endif

/* Runs the model on this thread, and returns a status. No output may overlap another buffer or the arena. */
int {{ name }}_run(void *arena{{ buffers }});

/* To share one call, call {{ name }}_begin. If it returns 0, call {{ name }}_work on any number of threads at once.
   Each returns a null pointer once the outputs are complete. When all have, the arena is free for the next call. */
int {{ name }}_begin(void *arena{{ buffers }});
void *{{ name }}_work(void *arena);

#ifdef __cplusplus
}
#endif

#endif
