// How a convolution ends: bias, output stage with its clamp, and then a fused table and residual Add or Mul.
// `constants` starts with four vectors for each block of four output channels.

struct Block {
    number: i32,
    bias: vec4<i32>,
    multiplier: vec4<i32>,
    shift: vec4<i32>,
    weight_zero: vec4<i32>,
}

fn block_of(number: i32) -> Block {
    let at = number * 4;
    return Block(number, constants[at], constants[at + 1], constants[at + 2], constants[at + 3]);
}

fn store(sums: vec4<i32>, block: Block, pixel: i32) {
    let index = pixel * p.output_words + block.number;
    let biased = sums + block.bias;
    if RULE == KEEP_SUMS {
        #unroll lane 4
        output[index * 4 + lane] = bitcast<u32>(biased[lane]);
        #end
        return;
    }
    var levels = requantize(biased, block.multiplier, block.shift);
    if HAS_TABLE == 1 {
        levels = entries(levels + (block.number * 4 + LANES) * p.table_stride);
    }
    if HAS_PAIRS == 1 {
        levels = entries(p.pairs + levels + unpack(second[index]) * 256);
    }
    output[index] = pack(levels);
}
