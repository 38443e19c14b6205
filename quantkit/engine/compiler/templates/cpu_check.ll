{# Whether this CPU can run the kernels. Each question leads to the next, or to %no. #}
{% macro require(label, type, value, mask) %}
  %{{ label }}.bits = and {{ type }} {{ value }}, {{ mask }}
  %{{ label }}.set = icmp eq {{ type }} %{{ label }}.bits, {{ mask }}
  br i1 %{{ label }}.set, label %{{ label }}.passed, label %no
{{ label }}.passed:
{%- endmacro %}
{% set cpuid = 'call {i32, i32, i32, i32} asm sideeffect "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"' %}
{% if arm_features and platform.system == "linux" %}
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
  %answer = alloca i32
  %size = alloca i64
{% if cpuid_bits %}
  ; A leaf past the last one gives another's bits.
  %first = {{ cpuid }}(i32 0, i32 0)
  %last_leaf = extractvalue {i32, i32, i32, i32} %first, 0
  %enough = icmp uge i32 %last_leaf, 7
{{ require("leaves", "i1", "%enough", 1) }}
{% for bits in cpuid_bits %}
  %leaf{{ loop.index }} = {{ cpuid }}(i32 {{ bits.leaf }}, i32 {{ bits.subleaf }})
  %register{{ loop.index }} = extractvalue {i32, i32, i32, i32} %leaf{{ loop.index }}, {{ bits.register }}
{{ require("cpuid" ~ loop.index, "i32", "%register" ~ loop.index, bits.mask) }}
{% endfor %}
  %saved = call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)
{{ require("system", "i32", "%saved", saved_registers) }}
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
