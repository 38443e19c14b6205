// Combines `value` of the code before it over `p.count` values that lie `p.step` apart, for each of `p.size` results.
// SHARES threads split that, and neighbouring threads take neighbouring values either way.

const THREADS = 256;
const RESULTS = THREADS / SHARES;

var<workgroup> parts: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var place = divide(i32(thread), RESULTS);
    if p.step == 1 {
        place = divide(i32(thread), SHARES).yx;
    }
    let result = group_number(id) * RESULTS + place.y;
    let at = divide(min(result, p.size - 1), p.step);
    var total = neutral();
    for (var index = place.x; index < p.count; index += SHARES) {
        total = combine(total, value((at.x * p.count + index) * p.step + at.y));
    }
    parts[place.y * SHARES + place.x] = total;
    workgroupBarrier();
    if place.x == 0 && result < p.size {
        for (var other = 1; other < SHARES; other++) {
            total = combine(total, parts[place.y * SHARES + other]);
        }
        output[result] = bitcast<u32>(total / f32(p.divisor));
    }
}
