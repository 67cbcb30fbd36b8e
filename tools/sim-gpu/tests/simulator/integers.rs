//! Integer instructions, against Rust's own integer types and the bit-by-bit definitions of PTX.

use crate::single::{cases, check};
use crate::support::Gpu;

fn operands() -> Vec<[u64; 3]> {
    let edges: Vec<u64> = [0, 3, 4, 5, 6, 7, 8, 15, 16, 31, 32, 63]
        .iter()
        .flat_map(|n| [1 << n, (1 << n) - 1, !0 << n])
        .collect();
    cases(3000, &edges, |random| random.u64(..) >> (random.u32(..2) * random.u32(..64)))
}

macro_rules! typed_test {
    ($($test:ident: $name:literal $register:literal $type:ty, $bits:ty, $wide:ty;)*) => { $(
        #[test]
        fn $test() {
            ccl_sim_gpu::test(&[], || {
                let (gpu, cases) = (Gpu::new(0), operands());
                let spell = |code: &str| code.replace('T', $name).replace('B', &$name[1..]).replace('#', $register);
                let same = |code: &str, f: fn($type, $type, $type) -> $type| {
                    check(&gpu, &spell(code), &cases, |a, b, c| f(a as _, b as _, c as _) as $bits as u64);
                };
                let mixed = |code: &str, f: fn($type, u64, u64) -> u64| {
                    check(&gpu, &spell(code), &cases, |a, b, c| f(a as _, b, c));
                };
                same("add.T #0, #1, #2", |a, b, _| a.wrapping_add(b));
                same("sub.T #0, #1, #2", |a, b, _| a.wrapping_sub(b));
                same("mad.lo.T #0, #1, #2, #3", |a, b, c| a.wrapping_mul(b).wrapping_add(c));
                same("mul.hi.T #0, #1, #2", |a, b, _| ((a as $wide * b as $wide) >> <$type>::BITS) as _);
                same("div.T #0, #1, #2", |a, b, _| if b == 0 { !0 } else { a.wrapping_div(b) });
                same("rem.T #0, #1, #2", |a, b, _| if b == 0 { !0 } else { a.wrapping_rem(b) });
                same("min.T #0, #1, #2", |a, b, _| a.min(b));
                same("max.T #0, #1, #2", |a, b, _| a.max(b));
                same("shr.T #0, #1, 5", |a, _, _| a >> 5);
                same("shl.bB #0, #1, 5", |a, _, _| a << 5);
                mixed("shr.T #0, #1, %r2", |a, n, _| a.unbounded_shr(n as u32) as $bits as u64);
                mixed("shl.bB #0, #1, %r2", |a, n, _| a.unbounded_shl(n as u32) as $bits as u64);
                mixed("setp.lt.T %p0, #1, #2", |a, b, _| (a < b as _).into());
                mixed("setp.le.T %p0, #1, #2", |a, b, _| (a <= b as _).into());
                mixed("setp.gt.T %p0, #1, #2", |a, b, _| (a > b as _).into());
                mixed("setp.ne.T %p0, #1, #2", |a, b, _| (a != b as _).into());
                mixed("setp.eq.T %p1, #1, #3; setp.ge.or.T %p2|%p0, #1, #2, %p1", |a, b, c| (a < b as _ || a == c as _).into());
                mixed("cvt.s64.T %d0, #1", |a, _, _| a as u64);
                mixed("cvt.s8.T %r0, #1", |a, _, _| a as i8 as u32 as u64);
                mixed("cvt.sat.s8.T %r0, #1", |a, _, _| (a as i128).clamp(-128, 127) as u32 as u64);
                mixed("cvt.rn.f32.T %r0, #1", |a, _, _| (a as f32).to_bits().into());
                mixed("cvt.rn.f64.T %d0, #1", |a, _, _| (a as f64).to_bits());
                mixed("ld.T %d0, [%d4]", |a, _, _| a as u64);
                if <$type>::BITS == 32 {
                    mixed("mad.wide.T %d0, #1, #2, %d3", |a, b, c| ((a as $wide * b as $type as $wide) as u64).wrapping_add(c));
                }
                if <$type>::BITS >= 32 {
                    mixed("popc.bB %r0, #1", |a, _, _| a.count_ones().into());
                    mixed("clz.bB %r0, #1", |a, _, _| a.leading_zeros().into());
                    same("brev.bB #0, #1", |a, _, _| a.reverse_bits());
                    mixed("bfe.T #0, #1, %r2, %r3", |a, start, length| {
                        let (start, length, top) = (start & 255, length & 255, u64::from(<$type>::BITS) - 1);
                        let bit = |index: u64| a as u64 >> index & 1;
                        let fill = if <$type>::MIN == 0 || length == 0 { 0 } else { bit((start + length - 1).min(top)) };
                        (0..=top).map(|i| if i < length && start + i <= top { bit(start + i) } else { fill } << i).sum()
                    });
                    mixed("bfi.bB #0, #1, #2, %r3, 9", |a, b, start| {
                        let field = (start & 255)..(start & 255) + 9;
                        let bit = |i| if field.contains(&i) { a as u64 >> (i - field.start) } else { b >> i } & 1;
                        (0..<$type>::BITS.into()).map(|i| bit(i) << i).sum()
                    });
                }
            });
        }
    )* };
}

typed_test! {
    unsigned_16: "u16" "%h" u16, u16, u32;
    signed_16: "s16" "%h" i16, u16, i32;
    unsigned_32: "u32" "%r" u32, u32, u64;
    signed_32: "s32" "%r" i32, u32, i64;
    unsigned_64: "u64" "%d" u64, u64, u128;
    signed_64: "s64" "%d" i64, u64, i128;
}

#[test]
fn carries_and_bit_shuffles() {
    ccl_sim_gpu::test(&[], || {
        let (gpu, cases) = (Gpu::new(0), operands());
        let wide = |code: &str, f: fn(u64, u64, u64) -> u64| check(&gpu, code, &cases, f);
        wide("add.cc.u64 %d5, %d1, %d2; addc.u64 %d0, %d3, 0", |a, b, c| {
            c.wrapping_add(a.overflowing_add(b).1.into())
        });
        wide("sub.cc.u64 %d5, %d1, %d2; subc.u64 %d0, %d3, 0", |a, b, c| {
            c.wrapping_sub((a < b).into())
        });
        wide("mad.lo.cc.u64 %d5, %d1, %d2, %d3; madc.hi.u64 %d0, %d1, %d2, 0", |a, b, c| {
            ((u128::from(a) * u128::from(b) + u128::from(c)) >> 64) as u64
        });
        let narrow = |code: &str, f: fn(u32, u32, u32) -> u32| {
            check(&gpu, code, &cases, |a, b, c| f(a as u32, b as u32, c as u32).into());
        };
        narrow(
            "add.cc.u32 %r5, %r1, %r2; addc.cc.u32 %r5, %r3, 0; addc.u32 %r0, 0, 0",
            |a, b, c| (a.checked_add(b).is_none() && c == u32::MAX).into(),
        );
        narrow("add.sat.s32 %r0, %r1, %r2", |a, b, _| (a as i32).saturating_add(b as i32) as u32);
        narrow("abs.s32 %r0, %r1", |a, _, _| (a as i32).unsigned_abs());
        narrow("bfind.u32 %r0, %r1", |a, _, _| 31u32.wrapping_sub(a.leading_zeros()));
        narrow("lop3.b32 %r0, %r1, %r2, %r3, 0x1A", |a, b, c| (a & b | c) ^ a);
        narrow("shf.l.wrap.b32 %r0, %r1, %r1, %r3", |a, _, n| a.rotate_left(n));
        narrow("shf.r.clamp.b32 %r0, %r1, %r2, %r3", |a, b, n| {
            if n >= 32 { b } else { a >> n | b.unbounded_shl(32 - n) }
        });
        narrow("mov.b32 %r0, {%h1, %h2}", |a, b, _| a & 0xffff | b << 16);
        narrow("set.lt.u32.u32 %r0, %r1, %r2", |a, b, _| if a < b { !0 } else { 0 });
        narrow("prmt.b32 %r0, %r1, %r2, %r3", |a, b, c| {
            let bytes = [a.to_le_bytes(), b.to_le_bytes()].concat();
            u32::from_le_bytes([0, 4, 8, 12].map(|at| match (c >> at & 15) as usize {
                index @ ..8 => bytes[index],
                index => 255 * (bytes[index - 8] / 128),
            }))
        });
    });
}
