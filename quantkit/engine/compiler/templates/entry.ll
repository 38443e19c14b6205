{# The functions that the header declares. They check the call, then hand the tables to the runner. #}
{% set buffers %}{% for port in ports %}, ptr %buffer{{ loop.index0 }}{% endfor %}{% endset %}
{% set argument_count = runner_arguments | length + 4 + ports | length %}
target triple = "{{ platform.triple }}"
target datalayout = "{{ data_layout }}"
attributes #0 = { nounwind {{ platform.function_attributes | join(" ") }} }

{% for key, content in data.items() %}
@{{ key }} = internal constant [{{ content | length }} x i8] {{ content | llvm_string }}, align 64
{% endfor %}
{% for kernel in ["runner"] + kernels %}
declare void @{{ kernel }}(i64)
{% endfor %}

define i32 @{{ name }}_run(ptr %given{{ buffers }}) #0 {
  %status = call i32 @prepare(ptr %given{{ buffers }})
  %ready = icmp eq i32 %status, 0
  br i1 %ready, label %run, label %done
run:
  %arena = call ptr @aligned(ptr %given)
  call void @work(ptr %arena, ptr null, i64 0)
  br label %done
done:
  ret i32 %status
}

define i32 @{{ name }}_begin(ptr %given{{ buffers }}) #0 {
entry:
  %status = call i32 @prepare(ptr %given{{ buffers }})
  %ready = icmp eq i32 %status, 0
  br i1 %ready, label %reset, label %done
reset:
  %arena = call ptr @aligned(ptr %given)
  %joined = getelementptr i8, ptr %arena, i64 8
  store i64 0, ptr %joined
  %counters = getelementptr i8, ptr %arena, i64 {{ arena.counters }}
  call void @llvm.memset.p0.i64(ptr %counters, i8 0, i64 {{ table.counter_bytes }}, i1 false)
  br label %done
done:
  ret i32 %status
}

define ptr @{{ name }}_work(ptr %given) #0 {
  %arena = call ptr @aligned(ptr %given)
  %mark = load i64, ptr %arena
  %checked = icmp eq i64 %mark, {{ checked_mark }}
  br i1 %checked, label %join, label %done
join:
  %joined = getelementptr i8, ptr %arena, i64 8
  %thread = atomicrmw add ptr %joined, i64 1 acq_rel
  %counters = getelementptr i8, ptr %arena, i64 {{ arena.counters }}
  call void @work(ptr %arena, ptr %counters, i64 %thread)
  br label %done
done:
  ret ptr null
}

define internal ptr @aligned(ptr %given) #0 {
  %past = getelementptr i8, ptr %given, i64 63
  %arena = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 -64)
  ret ptr %arena
}

; Checks a call and notes its buffers in the arena. Asking the CPU can take longer than a small model does, above all
; in a virtual machine, so the arena keeps a mark of the answer.
define internal i32 @prepare(ptr %given{{ buffers }}) #0 {
  %null0 = icmp eq ptr %given, null
{% for port in ports %}
  %missing{{ loop.index0 }} = icmp {{ "eq" if port.count else "ult" }} ptr %buffer{{ loop.index0 }}, null
  %null{{ loop.index }} = or i1 %null{{ loop.index0 }}, %missing{{ loop.index0 }}
{% endfor %}
  br i1 %null{{ ports | length }}, label %null, label %note
note:
  %arena = call ptr @aligned(ptr %given)
{% for port in ports %}
  %place{{ loop.index0 }} = getelementptr i8, ptr %arena, i64 {{ 64 + 8 * loop.index0 }}
  store ptr %buffer{{ loop.index0 }}, ptr %place{{ loop.index0 }}
{% endfor %}
  %mark = load volatile i64, ptr %arena
  %checked = icmp eq i64 %mark, {{ checked_mark }}
  br i1 %checked, label %ready, label %check
check:
  %capable = call i1 @has_instructions()
  br i1 %capable, label %ready, label %incapable
ready:
  store i64 {{ checked_mark }}, ptr %arena
  ret i32 0
incapable:
  ret i32 1
null:
  ret i32 2
}

; The table of kernels is made on the stack, so that the loader has no data to relocate.
define internal void @work(ptr %arena, ptr %counters, i64 %thread) #0 {
  %kernels = alloca [{{ kernels | length }} x ptr]
  %arguments = alloca [{{ argument_count }} x i64]
{% if platform.system == "windows" %}
  call void @grow_stack()
{% endif %}
{% for kernel in kernels %}
  %kernel{{ loop.index0 }} = getelementptr ptr, ptr %kernels, i64 {{ loop.index0 }}
  store ptr @{{ kernel }}, ptr %kernel{{ loop.index0 }}
{% endfor %}
  %own = mul i64 %thread, {{ arena.scratch_size }}
  %scratch = getelementptr i8, ptr %arena, i64 {{ arena.scratch }}
  %own_scratch = getelementptr i8, ptr %scratch, i64 %own
  %tensors = getelementptr i8, ptr %arena, i64 {{ arena.tensors }}
{% set named = {
  "phases": "ptr @phases", "phase_count": "i64 " ~ (table.phases | length - 1),
  "tasks": "ptr @tasks", "calls": "ptr @calls", "kernels": "ptr %kernels",
  "threads": "i64 " ~ table.threads, "yield_cpu": "ptr @yield",
  "counters": "ptr %counters", "thread": "i64 %thread",
} %}
{% macro argument(index, value) %}
  %argument{{ index }} = getelementptr i64, ptr %arguments, i64 {{ index }}
  store {{ value }}, ptr %argument{{ index }}
{%- endmacro %}
{% for key in runner_arguments %}
{{ argument(loop.index0, named[key]) }}
{% endfor %}
{% for base in ["i64 0", "ptr @constants", "ptr %own_scratch", "ptr %tensors"] %}
{{ argument(runner_arguments | length + loop.index0, base) }}
{% endfor %}
{% for port in ports %}
  %place{{ loop.index0 }} = getelementptr i8, ptr %arena, i64 {{ 64 + 8 * loop.index0 }}
  %buffer{{ loop.index0 }} = load ptr, ptr %place{{ loop.index0 }}
{{ argument(argument_count - loop.revindex, "ptr %buffer" ~ loop.index0) }}
{% endfor %}
  %address = ptrtoint ptr %arguments to i64
  call void @runner(i64 %address)
  ret void
}

{% set yield = "SwitchToThread" if platform.system == "windows" else "sched_yield" %}
declare i32 @{{ yield }}()
define internal void @yield(i64) #0 {
  call i32 @{{ yield }}()
  ret void
}

{% if platform.system == "windows" %}
; Windows grows a stack only if its pages are touched in order, and a kernel's frame may span several.
define internal void @grow_stack() #0 {
  %pages = alloca [32768 x i8]
{% for offset in range(32768 - 2048, -1, -2048) %}
  %page{{ offset }} = getelementptr i8, ptr %pages, i64 {{ offset }}
  store volatile i8 0, ptr %page{{ offset }}
{% endfor %}
  ret void
}
{% endif %}

{% include "cpu_check.ll" %}
