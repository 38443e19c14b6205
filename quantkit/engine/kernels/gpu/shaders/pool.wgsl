// Max or average pool of four channels. SHARES threads split a window, since a global pool has few outputs.
// For an average, `constants` has the bias, multiplier and shift of each output position, and its row of `tables`.

const THREADS = 256;
const WORDS = THREADS / SHARES;

var<workgroup> parts: array<vec4<i32>, THREADS>;

fn combine(a: vec4<i32>, b: vec4<i32>) -> vec4<i32> {
    return select(a + b, max(a, b), IS_MAX == 1);
}

// The highest level whose threshold a sum reaches.
fn search(sums: vec4<i32>, row: i32) -> vec4<i32> {
    var levels = vec4(0);
    for (var bit = 128; bit > 0; bit >>= 1u) {
        let at = levels + bit + row * 256;
        let thresholds = bitcast<vec4<i32>>(vec4(tables[at.x], tables[at.y], tables[at.z], tables[at.w]));
        levels += select(vec4(0), vec4(bit), sums >= thresholds);
    }
    return levels;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_number(id) * WORDS + i32(thread % WORDS);
    let share = i32(thread / WORDS);
    let word = divide(index, p.words);
    let row = divide(word.x, p.output_width);
    let sample = divide(row.x, p.output_height);
    let origin = vec2(sample.y * p.stride_down - p.top, row.y * p.stride_across - p.left);
    var total = vec4(0);
    if sample.x < p.samples {
        for (var tap = share; tap < p.taps; tap += SHARES) {
            let at = origin + divide(tap, p.kernel_width) * vec2(p.dilation_down, p.dilation_across);
            if is_inside(at, vec2(p.height, p.width)) {
                let pixel = (sample.x * p.height + at.x) * p.width + at.y;
                total = combine(total, unpack(first[pixel * p.words + word.y]) - p.storage_offset);
            }
        }
    }
    if SHARES > 1 {
        parts[thread] = total;
        workgroupBarrier();
        for (var other = 1; share == 0 && other < SHARES; other++) {
            total = combine(total, parts[i32(thread) + other * WORDS]);
        }
    }
    if share == 0 && sample.x < p.samples {
        if IS_MAX == 0 {
            let stage = constants[sample.y * p.output_width + row.y];
            if word.y < p.search_from {
                total = requantize(total + stage.x, vec4(stage.y), vec4(stage.z));
            } else {
                total = search(total, stage.w + select(0, p.last_rows, word.y >= p.last_from));
            }
        }
        output[index] = pack(total);
    }
}
