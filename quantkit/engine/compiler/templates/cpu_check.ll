{# Whether this CPU can run the kernels. Each question leads to the next, or to %no. #}
{% macro require(label, type, value, mask) %}
  %{{ label }}.bits = and {{ type }} {{ value }}, {{ mask }}
  %{{ label }}.set = icmp eq {{ type }} %{{ label }}.bits, {{ mask }}
  br i1 %{{ label }}.set, label %{{ label }}.passed, label %no
{{ label }}.passed:
{%- endmacro %}
{% if cpuid_bits %}
; cpuid(leaf, subleaf, results). LLVM has no intrinsic for it, and llvmlite assembles only for the host's architecture.
{% set code = [
  "49 89 d0",    "mov r8, rdx",
  "49 89 d9",    "mov r9, rbx",
  "89 f8",       "mov eax, edi",
  "89 f1",       "mov ecx, esi",
  "0f a2",       "cpuid",
  "41 89 00",    "mov [r8], eax",
  "41 89 58 04", "mov [r8 + 4], ebx",
  "41 89 48 08", "mov [r8 + 8], ecx",
  "4c 89 cb",    "mov rbx, r9",
][::2] | join(" ") %}
define internal x86_64_sysvcc void @cpuid(i32, i32, ptr) noinline nounwind
    prologue [{{ code.split() | length }} x i8] c"\{{ code | replace(" ", "\\") }}" {
  ret void
}

define internal i64 @saved_registers() #0 "target-features"="+xsave" {
  %bits = call i64 @llvm.x86.xgetbv(i32 0)
  ret i64 %bits
}
{% elif arm_features and platform.system == "linux" %}
declare i64 @getauxval(i64)
{% elif arm_features and platform.system == "windows" %}
declare i32 @IsProcessorFeaturePresent(i32)
{% elif arm_features %}
declare i32 @sysctlbyname(ptr, ptr, ptr, ptr, i64)
{% for feature in arm_features %}
@sysctl{{ loop.index }} = private constant [{{ feature.sysctl | length + 1 }} x i8] c"{{ feature.sysctl }}\00"
{% endfor %}
{% endif %}

define internal i1 @has_instructions() #0 {
  %answer = alloca [3 x i32]
  %size = alloca i64
{% if cpuid_bits %}
  ; A leaf past the last one gives another's bits.
  call x86_64_sysvcc void @cpuid(i32 0, i32 0, ptr %answer)
  %last_leaf = load i32, ptr %answer
  %enough = icmp uge i32 %last_leaf, 7
{{ require("leaves", "i1", "%enough", 1) }}
{% for bits in cpuid_bits %}
  call x86_64_sysvcc void @cpuid(i32 {{ bits.leaf }}, i32 {{ bits.subleaf }}, ptr %answer)
  %place{{ loop.index }} = getelementptr i32, ptr %answer, i64 {{ bits.register }}
  %register{{ loop.index }} = load i32, ptr %place{{ loop.index }}
{{ require("cpuid" ~ loop.index, "i32", "%register" ~ loop.index, bits.mask) }}
{% endfor %}
  %saved = call i64 @saved_registers()
{{ require("system", "i64", "%saved", saved_registers) }}
{% endif %}
{% for feature in arm_features %}
{% set found = "%found" ~ loop.index %}
{% if platform.system == "linux" %}
  {{ found }} = call i64 @getauxval(i64 {{ feature.entry }})
{{ require("feature" ~ loop.index, "i64", found, 2 ** feature.bit) }}
{% else %}
{% if platform.system == "windows" %}
  {{ found }} = call i32 @IsProcessorFeaturePresent(i32 {{ feature.windows }})
{% else %}
  store i32 0, ptr %answer
  store i64 4, ptr %size
  call i32 @sysctlbyname(ptr @sysctl{{ loop.index }}, ptr %answer, ptr %size, ptr null, i64 0)
  {{ found }} = load i32, ptr %answer
{% endif %}
  {{ found }}.yes = icmp ne i32 {{ found }}, 0
{{ require("feature" ~ loop.index, "i1", found ~ ".yes", 1) }}
{% endif %}
{% endfor %}
  ret i1 true
no:
  ret i1 false
}
