// A thread takes four channels of STRIP neighbouring pixels, and reads each input word of a row once.
// Weights are [h][w][channel], as int32 with their zero point taken off.

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let word = divide(group_number(id) * 128 + i32(thread), p.output_words);
    let strip = divide(word.x, p.strips);
    let sample = divide(strip.x, p.output_height);
    if sample.x >= p.samples {
        return;
    }
    let first_column = strip.y * STRIP * STRIDE - p.left;
    var sums: array<vec4<i32>, STRIP>;
    for (var tap_row = 0; tap_row < p.kernel_height; tap_row++) {
        let row = sample.y * p.stride_down - p.top + tap_row * p.dilation_down;
        let row_start = (sample.x * p.height + row) * p.width;
        var taps: array<vec4<i32>, TAPS>;
        #unroll tap TAPS
        taps[tap] = constants[p.weights + (tap_row * TAPS + tap) * p.output_words + word.y];
        #end
        #unroll offset SPAN
        var bytes = u32(p.input_zero) * 0x01010101u;
        if is_inside(vec2(row, first_column + offset), vec2(p.height, p.width)) {
            bytes = first[(row_start + first_column + offset) * p.output_words + word.y];
        }
        let levels = unpack(bytes);
        #unroll i STRIP
        const reach = offset - i * STRIDE;
        if reach >= 0 && reach % DILATION == 0 && reach / DILATION < TAPS {
            sums[i] += levels * taps[clamp(reach / DILATION, 0, TAPS - 1)];
        }
        #end
        #end
    }
    let block = block_of(word.y);
    #unroll i STRIP
    if strip.y * STRIP + i < p.output_width {
        store(sums[i], block, strip.x * p.output_width + strip.y * STRIP + i);
    }
    #end
}
