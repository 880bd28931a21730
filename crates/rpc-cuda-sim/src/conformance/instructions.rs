//! The interpreter's arithmetic, against the same sums in Rust.

use crate::rig::Gpu;

super::checks! {
    instructions_compute_what_rust_does,
}

/// PTX that leaves a result in `%r`, or a 32-bit one in `%w`, and the same function in Rust.
///
/// The inputs are `%a` and `%b`; `%x` and `%y` are their low halves, and `%f` and `%g` are those
/// converted from signed integers to f32. `%a` is also in memory, at `%in`.
type Case = (&'static str, fn(u64, u64) -> u64);

fn float(input: u64) -> f32 {
    input as i32 as f32
}

fn word(value: u32) -> u64 {
    value.into()
}

#[rustfmt::skip]
const CASES: &[Case] = &[
    ("add.u64 %r, %a, %b;", u64::wrapping_add),
    ("sub.s64 %r, %a, %b;", u64::wrapping_sub),
    ("add.s64 %r, %a, -0x10;", |a, _| a.wrapping_sub(16)),
    ("mul.lo.u64 %r, %a, %b;", u64::wrapping_mul),
    ("mul.hi.u64 %r, %a, %b;", |a, b| ((u128::from(a) * u128::from(b)) >> 64) as u64),
    ("mul.hi.s32 %w, %x, %y;", |a, b| (a as i32 as i64 * (b as i32 as i64)) as u64 >> 32),
    ("mul.wide.s32 %r, %x, %y;", |a, b| (a as i32 as i64 * (b as i32 as i64)) as u64),
    ("mad.lo.u32 %w, %x, %y, 5;", |a, b| word((a.wrapping_mul(b) as u32).wrapping_add(5))),
    ("mad.wide.u32 %r, %x, %y, %a;", |a, b| (word(a as u32) * word(b as u32)).wrapping_add(a)),
    ("div.u64 %r, %a, %b;", |a, b| a / b),
    ("div.s64 %r, %a, %b;", |a, b| (a as i64 / b as i64) as u64),
    ("rem.u64 %r, %a, %b;", |a, b| a % b),
    ("rem.u32 %w, %x, %y;", |a, b| word(a as u32 % b as u32)),
    ("min.s64 %r, %a, %b;", |a, b| (a as i64).min(b as i64) as u64),
    ("max.u32 %w, %x, %y;", |a, b| word((a as u32).max(b as u32))),
    ("neg.s64 %r, %a;", |a, _| a.wrapping_neg()),
    ("abs.s32 %w, %x;", |a, _| word((a as i32).unsigned_abs())),
    ("and.b64 %r, %a, %b;", |a, b| a & b),
    ("or.b64 %r, %a, %b; not.b64 %r, %r;", |a, b| !(a | b)),
    ("xor.b32 %w, %x, %y;", |a, b| word((a ^ b) as u32)),
    ("shl.b64 %r, %a, %y;", |a, b| a.unbounded_shl(b as u32)),
    ("shr.u32 %w, %x, %y;", |a, b| word((a as u32).unbounded_shr(b as u32))),
    ("shr.s64 %r, %a, %y;", |a, b| (a as i64).unbounded_shr(b as u32) as u64),
    ("setp.lt.s32 %p, %x, %y; selp.b64 %r, %a, 1, %p;",
        |a, b| if (a as i32) < b as i32 { a } else { 1 }),
    ("setp.hs.u64 %p, %a, %b; not.pred %p, %p; @!%p mov.u64 %r, 9;",
        |a, b| if a >= b { 9 } else { 0 }),
    ("cvt.s64.s32 %r, %x;", |a, _| a as i32 as u64),
    ("cvt.u64.u32 %r, %x;", |a, _| word(a as u32)),
    ("ld.global.s8 %r, [%in+1];", |a, _| (a >> 8) as i8 as u64),
    ("ld.global.u16 %w, [%in+2];", |a, _| (a >> 16) & 0xffff),
    ("add.f32 %h, %f, %g; mov.b32 %w, %h;", |a, b| word((float(a) + float(b)).to_bits())),
    ("mul.f32 %h, %f, 0f3DCCCCCD; mov.b32 %w, %h;", |a, _| word((float(a) * 0.1).to_bits())),
    ("div.rn.f32 %h, %f, %g; mov.b32 %w, %h;", |a, b| word((float(a) / float(b)).to_bits())),
    ("fma.rn.f32 %h, %f, %g, -1.5; mov.b32 %w, %h;",
        |a, b| word(float(a).mul_add(float(b), -1.5).to_bits())),
    ("setp.gt.f32 %p, %f, %g; selp.u32 %w, 1, 0, %p;", |a, b| (float(a) > float(b)).into()),
    ("cvt.rzi.u32.f32 %w, %f;", |a, _| word(float(a) as u32)),
];

const INPUTS: [u64; 7] = [
    1,
    3,
    40,
    0x8000_0001,
    0x1234_5678_9abc_def1,
    0xfedc_ba98_7654_3210,
    u64::MAX,
];

/// A kernel whose thread `i` reads the `i`th pair of inputs and writes the `i`th row of results.
fn ptx() -> String {
    let case = |(index, (code, _)): (usize, &Case)| {
        format!(
            "mov.u64 %r, 0; mov.u32 %w, 0;\n{code}\n\
             cvt.u64.u32 %t, %w; or.b64 %r, %r, %t; st.global.u64 [%out+{}], %r;\n",
            8 * index
        )
    };
    let cases: String = CASES.iter().enumerate().map(case).collect();
    format!(
        ".version 7.0\n.target sm_70\n.address_size 64
        .visible .entry test(.param .u64 results, .param .u64 inputs) {{
        .reg .pred %p; .reg .b32 %x, %y, %w; .reg .f32 %f, %g, %h;
        .reg .b64 %a, %b, %r, %t, %in, %out;
        ld.param.u64 %out, [results]; ld.param.u64 %in, [inputs]; mov.u32 %w, %tid.x;
        mad.wide.u32 %in, %w, 16, %in; mad.wide.u32 %out, %w, {}, %out;
        ld.global.v2.u64 {{%a, %b}}, [%in]; cvt.u32.u64 %x, %a; cvt.u32.u64 %y, %b;
        cvt.rn.f32.s32 %f, %x; cvt.rn.f32.s32 %g, %y;
        {cases}ret; }}",
        8 * CASES.len()
    )
}

fn instructions_compute_what_rust_does(gpu: &Gpu) {
    let pairs = INPUTS.map(|a| INPUTS.map(|b| [a, b])).concat();
    let bytes = pairs.as_flattened().iter().flat_map(|n| n.to_le_bytes());
    let (stream, kernel) = (gpu.stream(), gpu.kernel(&ptx()).unwrap());
    let inputs = gpu.memory(16 * pairs.len());
    let results = gpu.memory(8 * CASES.len() * pairs.len());
    stream.write(inputs, &bytes.collect::<Vec<_>>());
    let arguments: [&[u64]; 2] = [&[results.address()], &[inputs.address()]];
    // SAFETY: they are the kernel's arguments, and it writes only `results`.
    unsafe { stream.launch(kernel, 1, pairs.len() as u32, &arguments) };

    let results = stream.read(results);
    for (&[a, b], row) in pairs.iter().zip(results.as_chunks().0.chunks(CASES.len())) {
        for ((code, expected), &got) in CASES.iter().zip(row) {
            let got = u64::from_le_bytes(got);
            assert_eq!(got, expected(a, b), "`{code}` of {a:#x} and {b:#x}");
        }
    }
}
