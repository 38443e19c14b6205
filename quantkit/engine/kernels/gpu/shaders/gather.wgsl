// Any movement that works axis by axis. `tables` has, for each axis, the input offset of each index.
// A negative offset is padding, which holds a level for each channel.

fn element(at: vec4<i32>) -> i32 {
    let place = at + vec4(0, p.rows, p.columns, p.channel_offsets);
    let offsets = bitcast<vec4<i32>>(vec4(tables[place.x], tables[place.y], tables[place.z], tables[place.w]));
    if any(offsets < vec4(0)) {
        return i32(tables[p.padding + at.w]);
    }
    return first_byte(dot(offsets, vec4(1)));
}
