//! Runs one instruction over many operands, against a reference.

use crate::support::*;

/// `code` reads `%d1..%d3`, their low halves `%r1..%r3` or their low quarters `%h1..%h3`, and writes whichever of
/// `%d0`, `%r0`, `%h0` and `%p0` it names first. The last warp is partly empty, which takes another path.
pub fn check(gpu: &Gpu, code: &str, cases: &[[u64; 3]], reference: impl Fn(u64, u64, u64) -> u64) {
    let results = [
        ("%d0", ""),
        ("%r0", "cvt.u64.u32 %d0, %r0;"),
        ("%h0", "cvt.u64.u16 %d0, %h0;"),
        ("%p0", "selp.u64 %d0, 1, 0, %p0;"),
    ];
    let (_, widen) = results
        .into_iter()
        .filter_map(|(name, widen)| Some((code.find(name)?, widen)))
        .min()
        .unwrap();
    // Unpacking leaves bits above each narrow register, which the instruction must ignore.
    let load = |n| {
        format!(
            "ld.u64 %d{n}, [%d4+{}]; mov.b64 {{%r{n}, _}}, %d{n}; mov.b32 {{%h{n}, _}}, %r{n};",
            8 * n - 8
        )
    };
    let kernel = gpu.kernel(&format!(
        "mov.u32 %r4, %ctaid.x; mad.lo.u32 %r4, %r4, 100, %t; mad.wide.u32 %d4, %r4, 24, %a; {} {} {}
        {code}; {widen} st.u64 [%d4], %d0;",
        load(1),
        load(2),
        load(3)
    ));
    assert!(cases.len().is_multiple_of(100));
    let buffer = gpu.upload(cases);
    assert_eq!(
        gpu.run(&kernel, cases.len() as u32 / 100, 100, [buffer, 0]),
        CUDA_SUCCESS,
        "{code}"
    );
    for (&[a, b, c], [found, ..]) in cases.iter().zip(gpu.download::<[u64; 3]>(buffer, cases.len()))
    {
        let expected = reference(a, b, c);
        assert!(
            found == expected,
            "{code} of {a:#x}, {b:#x}, {c:#x} is {found:#x}, not {expected:#x}"
        );
    }
    cu!(cuMemFree_v2(buffer));
}

/// Operands that are `edges` half of the time, and otherwise come from `other`.
pub fn cases(
    count: usize,
    edges: &[u64],
    other: impl Fn(&mut fastrand::Rng) -> u64,
) -> Vec<[u64; 3]> {
    let random = &mut fastrand::Rng::with_seed(1);
    let mut operand =
        || if random.bool() { edges[random.usize(..edges.len())] } else { other(random) };
    (0..count).map(|_| [operand(), operand(), operand()]).collect()
}
