//! Floating-point instructions, against the CPU's own arithmetic and the `half` crate.

use half::{bf16, f16};

use crate::single::{cases, check};
use crate::support::Gpu;

fn single(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

fn canonical(value: f32) -> u64 {
    if value.is_nan() { 0x7fff_ffff } else { value.to_bits().into() }
}

/// Mostly with short fractions or close exponents, which is where ties and cancellation are.
fn operands(exponent_bits: u32, fraction_bits: u32) -> Vec<[u64; 3]> {
    let (unit, sign) = (1u64 << fraction_bits, 1u64 << (exponent_bits + fraction_bits));
    let (one, infinity) = (sign / 2 - unit, sign - unit);
    let edges = [
        0,
        1,
        3,
        unit - 1,
        unit,
        one - unit,
        one - 1,
        one,
        one + 1,
        infinity - 1,
        infinity,
        sign - 1,
    ];
    cases(10_000, &[edges, edges.map(|edge| edge | sign)].concat(), |random| {
        let near = one + (random.u64(..48) << fraction_bits) - 28 * unit;
        let exponent = if random.bool() { near } else { random.u64(..) } & infinity;
        random.u64(..) & (sign | (unit - 1) & !0 << random.u32(..fraction_bits)) | exponent
    })
}

#[test]
fn single_precision_and_its_conversions() {
    ccl_sim_gpu::test(&[], || {
        let (gpu, cases) = (Gpu::new(0), operands(8, 23));
        let same = |code: &str, f: fn(f32, f32, f32) -> f32| {
            check(&gpu, code, &cases, |a, b, c| canonical(f(single(a), single(b), single(c))));
        };
        let bits = |code: &str, f: fn(f32, f32) -> u64| {
            check(&gpu, code, &cases, |a, b, _| f(single(a), single(b)))
        };
        same("add.f32 %r0, %r1, %r2", |a, b, _| a + b);
        same("mul.rn.f32 %r0, %r1, 0f40400000", |a, _, _| a * 3.0);
        same("fma.rn.f32 %r0, %r1, %r2, %r3", f32::mul_add);
        same(
            "add.sat.f32 %r0, %r1, %r2",
            |a, b, _| if a + b > 0.0 { (a + b).min(1.0) } else { 0.0 },
        );
        same("add.ftz.f32 %r0, %r1, %r2", |a, b, _| {
            let flush = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
            flush(flush(a) + flush(b))
        });
        same("min.f32 %r0, %r1, %r2", |a, b, _| {
            if a == b && a.is_sign_negative() {
                a
            } else if a == b {
                b
            } else {
                a.min(b)
            }
        });
        same("max.NaN.f32 %r0, %r1, %r2", |a, b, _| match a.partial_cmp(&b) {
            None => f32::NAN,
            Some(_) if a == b => f32::from_bits(a.to_bits() & b.to_bits()),
            Some(_) => a.max(b),
        });
        same("neg.f32 %r0, %r1", |a, _, _| -a);
        same("cvt.rmi.f32.f32 %r0, %r1", |a, _, _| a.floor());
        bits("setp.le.f32 %p0, %r1, %r2", |a, b| (a <= b).into());
        bits("setp.ne.f32 %p0, %r1, %r2", |a, b| {
            a.partial_cmp(&b).is_some_and(|order| order.is_ne()).into()
        });
        bits("setp.neu.f32 %p0, %r1, %r2", |a, b| (a != b).into());
        bits("setp.gtu.f32 %p0, %r1, %r2", |a, b| {
            a.partial_cmp(&b).is_none_or(|order| order.is_gt()).into()
        });
        bits("setp.nan.f32 %p0, %r1, %r2", |a, b| (a.is_nan() || b.is_nan()).into());
        bits("testp.subnormal.f32 %p0, %r1", |a, _| a.is_subnormal().into());
        bits("cvt.rzi.s32.f32 %r0, %r1", |a, _| (a as i32 as u32).into());
        bits("cvt.rni.u64.f32 %d0, %r1", |a, _| {
            if a.is_nan() { 1 << 63 } else { a.round_ties_even() as u64 }
        });
        bits("cvt.rn.f16.f32 %h0, %r1", |a, _| to_f16(a));
        bits("cvt.rn.bf16.f32 %h0, %r1", |a, _| to_bf16(a));
        bits("cvt.rn.f16x2.f32 %r0, %r1, %r2", |a, b| to_f16(a) << 16 | to_f16(b));
        bits("cvt.rn.bf16x2.f32 %r0, %r1, %r2", |a, b| to_bf16(a) << 16 | to_bf16(b));
        bits("cvt.rn.satfinite.f16.f32 %h0, %r1", |a, _| to_f16(a.clamp(-65504.0, 65504.0)));
    });
}

fn to_f16(value: f32) -> u64 {
    if value.is_nan() { 0x7fff } else { f16::from_f32(value).to_bits().into() }
}

fn to_bf16(value: f32) -> u64 {
    if value.is_nan() { 0x7fff } else { bf16::from_f32(value).to_bits().into() }
}

#[test]
fn every_half_precision_value() {
    ccl_sim_gpu::test(&[], || {
        let gpu = Gpu::new(0);
        let cases: Vec<_> = (0..65_600u64).map(|a| [a, a * 40_503, 0]).collect();
        let half = |bits: u64| f16::from_bits(bits as u16).to_f32();
        let brain = |bits: u64| bf16::from_bits(bits as u16).to_f32();
        check(&gpu, "cvt.f32.f16 %r0, %h1", &cases, |a, _, _| canonical(half(a)));
        check(&gpu, "cvt.f32.bf16 %r5, %h1; mul.f32 %r0, %r5, 0f3F800000", &cases, |a, _, _| {
            canonical(brain(a))
        });
        // Single precision is wide enough that rounding these twice does no harm.
        check(&gpu, "add.f16 %h0, %h1, %h2", &cases, |a, b, _| to_f16(half(a) + half(b)));
        check(&gpu, "mul.f16x2 %r0, %r1, %r2", &cases, |a, b, _| {
            to_f16(half(a) * half(b)) | to_f16(half(a >> 16) * half(b >> 16)) << 16
        });
    });
}

/// The CPU rounds in any mode if asked in assembly.
#[cfg(target_arch = "x86_64")]
#[test]
fn every_rounding_mode() {
    macro_rules! on_cpu {
        ($instruction:literal, $mode:expr) => {
            |a: u64, b: u64, c: u64| {
                let (mut result, control) = (f64::from_bits(a), [0x1f80u32 | $mode << 13, 0x1f80]);
                unsafe {
                    std::arch::asm!(
                        "ldmxcsr [{0}]", $instruction, "ldmxcsr [{0} + 4]", in(reg) &control,
                        inout("xmm0") result, in("xmm1") f64::from_bits(b), in("xmm2") f64::from_bits(c),
                    );
                }
                result.to_bits()
            }
        };
    }
    ccl_sim_gpu::test(&[], || {
        let (gpu, singles, doubles) = (Gpu::new(0), operands(8, 23), operands(11, 52));
        for (mode, name) in [(0, "rn"), (1, "rm"), (2, "rp"), (3, "rz")] {
            let narrow = |code: &str, cases, f: &dyn Fn(u64, u64, u64) -> u64| {
                check(&gpu, &code.replace('R', name), cases, |a, b, c| {
                    canonical(single(f(a, b, c)))
                });
            };
            // PTX does not say which NaN a double-precision instruction returns.
            let wide = |code: &str, f: &dyn Fn(u64, u64, u64) -> u64| {
                let code = code.replace('R', name)
                    + "; setp.nan.f64 %p1, %d0, %d0; selp.b64 %d0, -1, %d0, %p1";
                check(&gpu, &code, &doubles, |a, b, c| {
                    Some(f(a, b, c)).filter(|&x| !f64::from_bits(x).is_nan()).unwrap_or(!0)
                });
            };
            narrow("add.R.f32 %r0, %r1, %r2", &singles, &on_cpu!("addss xmm0, xmm1", mode));
            narrow("sub.R.f32 %r0, %r1, %r2", &singles, &on_cpu!("subss xmm0, xmm1", mode));
            narrow("mul.R.f32 %r0, %r1, %r2", &singles, &on_cpu!("mulss xmm0, xmm1", mode));
            narrow("div.R.f32 %r0, %r1, %r2", &singles, &on_cpu!("divss xmm0, xmm1", mode));
            narrow("sqrt.R.f32 %r0, %r1", &singles, &on_cpu!("sqrtss xmm0, xmm0", mode));
            narrow("cvt.R.f32.f64 %r0, %d1", &doubles, &on_cpu!("cvtsd2ss xmm0, xmm0", mode));
            narrow("cvt.R.f32.s32 %r0, %r1", &singles, &on_cpu!("cvtdq2ps xmm0, xmm0", mode));
            wide("add.R.f64 %d0, %d1, %d2", &on_cpu!("addsd xmm0, xmm1", mode));
            wide("sub.R.f64 %d0, %d1, %d2", &on_cpu!("subsd xmm0, xmm1", mode));
            wide("mul.R.f64 %d0, %d1, %d2", &on_cpu!("mulsd xmm0, xmm1", mode));
            wide("div.R.f64 %d0, %d1, %d2", &on_cpu!("divsd xmm0, xmm1", mode));
            wide("sqrt.R.f64 %d0, %d1", &on_cpu!("sqrtsd xmm0, xmm0", mode));
            if is_x86_feature_detected!("fma") {
                narrow(
                    "fma.R.f32 %r0, %r1, %r2, %r3",
                    &singles,
                    &on_cpu!("vfmadd213ss xmm0, xmm1, xmm2", mode),
                );
                wide(
                    "fma.R.f64 %d0, %d1, %d2, %d3",
                    &on_cpu!("vfmadd213sd xmm0, xmm1, xmm2", mode),
                );
            }
        }
    });
}
