// Convolution as a tiled matrix product, with no im2col buffer. A word is four input channels of one tap.
// A workgroup takes QUADS * 4 pixels and WIDE blocks of four output channels, DEPTH words at a time.
// A thread keeps the sums of ROWS quads of pixels and BLOCKS blocks.
// Weights are [group][out / 4][in / 4][h][w][4 x 4], as signed bytes.

const THREADS = 128;
const DEPTH = 8;
const LOADERS = THREADS / DEPTH;
const DOWN = THREADS / ACROSS;
const QUADS = DOWN * ROWS;
const WIDE = ACROSS * BLOCKS;
const TO_SIGNED = 0x80808080u;

// One spare entry in each row keeps the rows in different banks.
var<workgroup> pixels: array<vec4<u32>, DEPTH * (QUADS + 1)>;
var<workgroup> weights: array<vec4<u32>, DEPTH * (WIDE + 1)>;

// Where the window of an output pixel starts: the sample's first input row, then the row and column within it.
fn origin_of(pixel: i32) -> vec3<i32> {
    let inside = min(pixel, p.pixels - 1);
    if POINTWISE == 1 {
        return vec3(inside, 0, 0);
    }
    let row = divide(inside, p.output_width);
    let sample = divide(row.x, p.output_height);
    if TRANSPOSED == 1 {
        return vec3(sample.x * p.height, sample.y + p.top, row.y + p.left);
    }
    return vec3(sample.x * p.height, sample.y * p.stride_down - p.top, row.y * p.stride_across - p.left);
}

// `tap` is a row and column from the origin. Padding holds the zero point.
fn load(origin: vec3<i32>, tap: vec2<i32>, word: i32, wanted: bool) -> u32 {
    var present = wanted;
    var pixel = origin.x;
    if POINTWISE == 0 {
        var at = origin.yz + tap;
        if TRANSPOSED == 1 {
            let reach = origin.yz - tap;
            at = reach / vec2(p.stride_down, p.stride_across);
            present &= all(at * vec2(p.stride_down, p.stride_across) == reach);
        }
        present &= is_inside(at, vec2(p.height, p.width));
        pixel = (origin.x + at.x) * p.width + at.y;
    }
    var bytes = u32(p.input_zero) * 0x01010101u;
    if present {
        bytes = first[pixel * p.input_words + word];
    }
    return bytes ^ TO_SIGNED;
}

fn dots(word: u32, block: vec4<u32>) -> vec4<i32> {
    return vec4(
        dot4I8Packed(word, block.x),
        dot4I8Packed(word, block.y),
        dot4I8Packed(word, block.z),
        dot4I8Packed(word, block.w),
    );
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if group_number(id) >= p.workgroups {
        return;
    }
    let column = divide(group_number(id), p.column_tiles);
    let row = divide(column.x, p.groups);
    let first_pixel = row.x * QUADS * 4;
    let first_block = column.y * WIDE;
    let group = row.y;
    let lane = i32(thread % DEPTH);
    let loader = i32(thread / DEPTH);
    let across = i32(thread % ACROSS);
    let down = i32(thread / ACROSS);

    var origins: array<vec3<i32>, LOADS * 4>;
    #unroll i LOADS*4
    origins[i] = origin_of(first_pixel + (loader + i / 4 * LOADERS) * 4 + i % 4);
    #end
    let own_weights = p.weights + (group * p.group_blocks + first_block + loader) * p.words;
    let loads_weights = loader < WIDE && first_block + loader < p.group_blocks;

    var sums: array<vec4<i32>, ROWS * 4 * BLOCKS>;
    var input_sums: array<vec4<i32>, ROWS>;
    var next_pixels: array<vec4<u32>, LOADS>;
    // Each pass fetches its own words, and multiplies those of the pass before while they arrive.
    for (var start = 0; start < p.words + DEPTH; start += DEPTH) {
        let wanted = start + lane < p.words;
        var word = vec2(0, start + lane);
        var tap = vec2(0, 0);
        if POINTWISE == 0 {
            word = divide(start + lane, p.group_words);
            tap = divide(word.x, p.kernel_width) * vec2(p.dilation_down, p.dilation_across);
        }
        #unroll i LOADS*4
        next_pixels[i / 4][i % 4] = load(origins[i], tap, group * p.group_words + word.y, wanted);
        #end
        var next_weights = vec4(0);
        if wanted & loads_weights {
            next_weights = constants[own_weights + word.y * p.taps + word.x];
        }
        if start > 0 {
            for (var k = 0; k < DEPTH; k++) {
                #unroll r ROWS
                let quad = pixels[k * (QUADS + 1) + down + r * DOWN];
                #unroll b BLOCKS
                let block = weights[k * (WIDE + 1) + across + b * ACROSS];
                #unroll i 4
                sums[(r * 4 + i) * BLOCKS + b] += dots(quad[i], block);
                #end
                #end
                if ASYMMETRIC == 1 {
                    input_sums[r] += dots(0x01010101u, quad) - 4 * (p.input_zero - 128);
                }
                #end
            }
        }
        if start < p.words {
            workgroupBarrier();
            #unroll i LOADS
            pixels[lane * (QUADS + 1) + loader + i * LOADERS] = next_pixels[i];
            #end
            if loader < WIDE {
                weights[lane * (WIDE + 1) + loader] = bitcast<vec4<u32>>(next_weights);
            }
            workgroupBarrier();
        }
    }

    #unroll b BLOCKS
    let number = first_block + across + b * ACROSS;
    if number < p.group_blocks {
        let block = block_of(group * p.group_blocks + number);
        #unroll i ROWS*4
        let pixel = first_pixel + (down + i / 4 * DOWN) * 4 + i % 4;
        if pixel < p.pixels {
            store(sums[i * BLOCKS + b] - block.weight_zero * input_sums[i / 4][i % 4], block, pixel);
        }
        #end
    }
    #end
}
