// Runs `element` of the shader before it for every byte of the output, a word to a thread.

// The NHWC position of an output byte.
fn position(index: i32) -> vec4<i32> {
    let pixel = divide(index, p.channels);
    let row = divide(pixel.x, p.width);
    return vec4(divide(row.x, p.height), row.y, pixel.y);
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let word = group_number(id) * 128 + i32(thread);
    if word > (p.size - 1) / 4 {
        return;
    }
    let start = position(word * 4);
    var bytes: vec4<i32>;
    #unroll lane 4
    if WHOLE_WORDS == 1 {
        bytes[lane] = element(start + vec4(0, 0, 0, lane));
    } else {
        bytes[lane] = element(position(min(word * 4 + lane, p.size - 1)));
    }
    #end
    output[word] = pack(bytes);
}
