// A table of one level and its channel, or of a pair of levels. `constants` has the strides of both inputs.

fn element(at: vec4<i32>) -> i32 {
    let level = first_byte(dot(at, constants[0]));
    if HAS_PAIRS == 1 {
        return entry(level + second_byte(dot(at, constants[1])) * 256);
    }
    return entry(level + at.w * p.table_stride);
}
