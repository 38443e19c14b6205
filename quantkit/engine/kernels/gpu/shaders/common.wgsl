// What every shader starts with. Tensors are dense NHWC bytes, four to a word; an int8 level is stored plus 128.
// The host adds the constants in capitals and the struct of parameters.

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> first: array<u32>;
@group(0) @binding(2) var<storage, read> second: array<u32>;
@group(0) @binding(3) var<storage, read> third: array<u32>;
@group(0) @binding(4) var<storage, read> fourth: array<u32>;
@group(0) @binding(5) var<storage, read> fifth: array<u32>;
@group(0) @binding(6) var<storage, read> constants: array<vec4<i32>>;
@group(0) @binding(7) var<storage, read> tables: array<u32>;
@group(0) @binding(8) var<storage, read_write> output: array<u32>;

const LANES = vec4(0, 1, 2, 3);
const SINGLE = 0;
const DOUBLE = 1;
const FLOAT = 2;
const KEEP_SUMS = 3;

// Workgroups come in rows, since a dispatch may be only so wide.
fn group_number(id: vec3<u32>) -> i32 {
    return i32(id.x) + i32(id.y) * p.groups_in_row;
}

// The quotient and remainder of numbers that are not negative.
fn divide(a: i32, b: i32) -> vec2<i32> {
    let quotient = i32(u32(a) / u32(b));
    return vec2(quotient, a - quotient * b);
}

fn is_inside(at: vec2<i32>, size: vec2<i32>) -> bool {
    return all(vec2<u32>(at) < vec2<u32>(size));
}

fn unpack(word: u32) -> vec4<i32> {
    return vec4<i32>((vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u));
}

fn pack(bytes: vec4<i32>) -> u32 {
    return u32(bytes.x | (bytes.y << 8u) | (bytes.z << 16u) | (bytes.w << 24u));
}

fn byte_of(word: u32, index: i32) -> i32 {
    return i32((word >> (u32(index & 3) * 8u)) & 255u);
}

fn first_byte(index: i32) -> i32 {
    return byte_of(first[index >> 2u], index);
}

fn second_byte(index: i32) -> i32 {
    return byte_of(second[index >> 2u], index);
}

fn entry(index: i32) -> i32 {
    return byte_of(tables[index >> 2u], index);
}

fn entries(index: vec4<i32>) -> vec4<i32> {
    return vec4(entry(index.x), entry(index.y), entry(index.z), entry(index.w));
}
