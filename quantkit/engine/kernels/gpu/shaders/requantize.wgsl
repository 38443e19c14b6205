// The output stage. Under the FLOAT rule, `multiplier` holds the bits of a float32 scale.

fn requantize(sums: vec4<i32>, multiplier: vec4<i32>, shift: vec4<i32>) -> vec4<i32> {
    let low = vec4(p.low - p.output_zero);
    let high = vec4(p.high - p.output_zero);
    if RULE == FLOAT {
        let steps = round(vec4<f32>(sums) * bitcast<vec4<f32>>(multiplier));
        return vec4<i32>(clamp(steps, vec4<f32>(low), vec4<f32>(high))) + p.output_zero;
    }
    let zero = vec4(0);
    let half = vec4(16u);
    let mask = vec4(0xffff);
    // WGSL has no 64-bit product, so it is put together from 16-bit halves. No partial sum overflows.
    let value = sums << vec4<u32>(max(-shift, zero));
    let lowest = vec4<i32>((vec4<u32>(value & mask) * vec4<u32>(multiplier & mask)) >> half);
    let lower = (value >> half) * (multiplier & mask) + lowest;
    let upper = (value & mask) * (multiplier >> half) + (lower & mask);
    var scaled = ((value >> half) * (multiplier >> half) + (lower >> half)) * 2 + (upper >> vec4(15u));
    if RULE == DOUBLE {
        scaled += (upper >> vec4(14u)) & vec4(1);
        scaled += select(zero, scaled >> vec4(31u), shift > zero);
    }
    let last_bit_out = (scaled >> vec4<u32>(clamp(shift - 1, zero, vec4(31)))) & select(zero, vec4(1), shift > zero);
    let steps = (scaled >> vec4<u32>(clamp(shift, zero, vec4(31)))) + last_bit_out;
    return clamp(steps, low, high) + p.output_zero;
}
