// Runs `value` of the code before it for every value of the output, a word to a thread.
// A result of fewer than 32 bits is a whole number, and is stored plus OFFSET.

const IN_WORD = 32 / BITS;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let word = group_number(id) * 128 + i32(thread);
    if word > (p.size - 1) / IN_WORD {
        return;
    }
    var bits = 0u;
    for (var lane = 0; lane < IN_WORD; lane++) {
        let result = value(min(word * IN_WORD + lane, p.size - 1));
        let stored = select(bitcast<u32>(i32(result) + OFFSET), bitcast<u32>(result), BITS == 32);
        bits = insertBits(bits, stored, u32(lane * BITS), u32(BITS));
    }
    output[word] = bits;
}
