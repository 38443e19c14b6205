// A thread takes four output channels of four pixels. `constants` has the bias, then the weights as [tap][input][output],
// with the outputs padded to whole blocks. In a MIXED block, the channels belong to different groups.

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let place = divide(group_number(id) * 128 + i32(thread), p.blocks);
    if place.x * 4 >= p.pixels {
        return;
    }
    let channels = place.y * 4 + LANES;
    let starts = min(channels, vec4(p.outputs - 1)) / p.group_outputs * p.depth;
    var sums: array<vec4<f32>, 4>;
    var origins: array<vec3<i32>, 4>;
    #unroll i 4
    let row = divide(min(place.x * 4 + i, p.pixels - 1), p.output_width);
    let sample = divide(row.x, p.output_height);
    origins[i] = vec3(sample.x * p.height, sample.y * p.stride_down - p.top, row.y * p.stride_across - p.left);
    sums[i] = bitcast<vec4<f32>>(constants[place.y]);
    #end
    for (var tap = 0; tap < p.taps; tap++) {
        var pixels: array<i32, 4>;
        #unroll i 4
        let at = origins[i].yz + divide(tap, p.kernel_width) * vec2(p.dilation_down, p.dilation_across);
        pixels[i] = select(-1, (origins[i].x + at.x) * p.width + at.y, is_inside(at, vec2(p.height, p.width)));
        #end
        for (var input = 0; input < p.depth; input++) {
            let weights = bitcast<vec4<f32>>(constants[(1 + tap * p.depth + input) * p.blocks + place.y]);
            #unroll i 4
            if pixels[i] >= 0 {
                let at = starts + pixels[i] * p.inputs + input;
                var bits = vec4(first[at.x]);
                if MIXED == 1 {
                    bits = vec4(bits.x, first[at.y], first[at.z], first[at.w]);
                }
                sums[i] = fma(bitcast<vec4<f32>>(bits), weights, sums[i]);
            }
            #end
        }
    }
    #unroll i 4
    #unroll lane 4
    if place.x * 4 + i < p.pixels && channels[lane] < p.outputs {
        output[(place.x * 4 + i) * p.outputs + channels[lane]] = bitcast<u32>(sums[i][lane]);
    }
    #end
    #end
}
