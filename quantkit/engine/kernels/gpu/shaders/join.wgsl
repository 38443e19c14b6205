// Each row of the output is a row of the first input, then one of the second.

fn element(at: vec4<i32>) -> i32 {
    if at.w < p.first_size {
        return first_byte(at.x * p.first_size + at.w);
    }
    return second_byte(at.x * (p.channels - p.first_size) + at.w - p.first_size);
}
