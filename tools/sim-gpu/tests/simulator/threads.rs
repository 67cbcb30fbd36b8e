//! Threads that branch, meet and exchange values, in orders that the seed decides.

use crate::support::*;

const SEED: [(&str, &str); 1] = [("CCL_SIM_SEED", "7")];

/// What each of 80 threads leaves in `%r0`, given one word of zeroed memory at `%b`.
fn results(gpu: &Gpu, declarations: &str, body: &str) -> Vec<u32> {
    let kernel = gpu.load(&module(
        declarations,
        &format!("{body} mad.wide.u32 %d0, %t, 4, %a; st.u32 [%d0], %r0;"),
    ));
    let buffer = gpu.upload(&[0u32; 81]);
    assert_eq!(gpu.run(&kernel, 1, 80, [buffer, buffer + 320]), CUDA_SUCCESS, "{body}");
    gpu.download(buffer, 80)
}

fn expect(gpu: &Gpu, body: &str, expected: impl Fn(u32) -> u32) {
    assert_eq!(results(gpu, "", body), Vec::from_iter((0..80).map(expected)), "{body}");
}

#[test]
fn warps_exchange_values() {
    ccl_sim_gpu::test(&SEED, || {
        let gpu = &Gpu::new(0);
        expect(gpu, "shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", |t| t ^ 5);
        expect(gpu, "shfl.sync.idx.b32 %r0, %t, 3, 0x181f, -1;", |t| t / 8 * 8 + 3);
        expect(gpu, "shfl.sync.up.b32 %r0|%p0, %t, 2, 0, -1; @!%p0 mov.u32 %r0, 99;", |t| {
            if t % 32 < 2 { 99 } else { t - 2 }
        });
        expect(gpu, "shfl.sync.down.b32 %r0, %t, 1, 0x101f, -1;", |t| t + u32::from(t % 16 < 15));
        let below_40 = "setp.lt.u32 %p0, %t, 40;";
        expect(gpu, &format!("{below_40} vote.sync.ballot.b32 %r0, %p0, -1;"), |t| {
            [!0, 0xff, 0][t as usize / 32]
        });
        for (mode, expected) in [("all", [1, 0, 0]), ("any", [1, 1, 0]), ("uni", [1, 0, 1])] {
            let body =
                format!("{below_40} vote.sync.{mode}.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1;");
            expect(gpu, &body, |t| expected[t as usize / 32]);
        }
        expect(gpu, "redux.sync.max.u32 %r0, %t, -1;", |t| (t | 31).min(79));
        // The odd lanes take a detour that lies after the exchange.
        let detour = "and.b32 %r1, %t, 1; setp.eq.u32 %p0, %r1, 1; mov.u32 %r1, %t; @%p0 bra far;
            back: shfl.sync.bfly.b32 %r0, %r1, 1, 31, -1; bra end; far: add.u32 %r1, %r1, 100; bra back; end:";
        expect(gpu, detour, |t| if t % 2 == 0 { t + 101 } else { t - 1 });
    });
}

#[test]
fn barriers_count_and_ignore_threads_that_exit() {
    ccl_sim_gpu::test(&SEED, || {
        let gpu = &Gpu::new(0);
        expect(gpu, "setp.lt.u32 %p0, %t, 50; bar.red.popc.u32 %r0, 0, !%p0;", |_| 30);
        expect(
            gpu,
            "setp.eq.u32 %p0, %t, 70; bar.red.or.pred %p1, 1, %p0; selp.u32 %r0, 1, 2, %p1;",
            |_| 1,
        );
        expect(
            gpu,
            "setp.ne.u32 %p0, %t, 70; bar.red.and.pred %p1, 1, %p0; selp.u32 %r0, 1, 2, %p1;",
            |_| 2,
        );
        expect(gpu, "setp.ge.u32 %p0, %t, 40; @%p0 exit; bar.red.popc.u32 %r0, 0, !%p0;", |t| {
            40 * u32::from(t < 40)
        });
        let producer = ".shared .u32 s; setp.ge.u32 %p0, %t, 64; @%p0 exit; setp.lt.u32 %p0, %t, 32; mov.u32 %r0, 1;
            @%p0 st.shared.u32 [s], 6; @%p0 bar.arrive 3, 64; @!%p0 bar.sync 3, 64; @!%p0 ld.shared.u32 %r0, [s];";
        expect(gpu, producer, |t| [1, 6, 0][t as usize / 32]);
    });
}

#[test]
fn lanes_of_one_warp_can_wait_for_each_other() {
    ccl_sim_gpu::test(&[], || {
        let baton = "again: ld.acquire.gpu.u32 %r0, [%b]; setp.ne.u32 %p0, %r0, %t; @%p0 bra again;
            add.u32 %r1, %t, 1; st.release.gpu.u32 [%b], %r1;";
        expect(&Gpu::new(0), baton, |t| t);
    });
}

#[test]
fn tables_calls_and_variables() {
    ccl_sim_gpu::test(&SEED, || {
        let gpu = &Gpu::new(0);
        let table =
            "rem.u32 %r1, %t, 3; mov.u32 %r0, 0; list: .branchtargets x, y, z; brx.idx %r1, list;
            z: add.u32 %r0, %r0, 100; y: add.u32 %r0, %r0, 10; x: add.u32 %r0, %r0, 1;";
        expect(gpu, table, |t| [1, 11, 111][t as usize % 3]);
        let functions = ".global .align 4 .u32 steps[2] = {10, 20};
            .func (.param .b32 sum) plus(.param .b32 x) {
                .reg .b32 %r<2>; ld.param.b32 %r0, [x]; ld.global.u32 %r1, [steps+4];
                add.u32 %r0, %r0, %r1; st.param.b32 [sum+0], %r0; ret; }";
        let call = "{ .param .b32 x; .param .b32 y; st.param.b32 [x], %r0; call (y), plus, (x); ld.param.b32 %r0, [y]; }";
        let body =
            format!("mov.u32 %r0, %t; setp.lt.u32 %p0, %t, 9; @%p0 bra once; {call} once: {call}");
        assert_eq!(
            results(gpu, functions, &body),
            Vec::from_iter((0..80).map(|t| t + if t < 9 { 20 } else { 40 }))
        );
    });
}

#[test]
fn the_seed_decides_the_order_of_threads_and_blocks() {
    let order = |seed| {
        let output = ccl_sim_gpu::test_output(&[("CCL_SIM_SEED", seed)], || {
            let gpu = Gpu::new(0);
            let mut tickets = results(&gpu, "", "atom.global.add.u32 %r0, [%b], 1;");
            let blocks = gpu.upload(&[0u32; 9]);
            let kernel = gpu.kernel(
                "atom.inc.u32 %r0, [%a+32], 99; mov.u32 %r1, %ctaid.x; mad.wide.u32 %d0, %r1, 4, %a; st.u32 [%d0], %r0;",
            );
            assert_eq!(gpu.run(&kernel, 8, 1, [blocks, 0]), CUDA_SUCCESS);
            eprint!("{tickets:?}\n{:?}", gpu.download::<u32>(blocks, 8));
            tickets.sort();
            assert_eq!(tickets, Vec::from_iter(0..80));
        })?;
        assert!(output.status.success(), "{}", stderr(&output));
        stderr(&output)
            .split_once('\n')
            .map(|(threads, blocks)| (threads.to_owned(), blocks.to_owned()))
    };
    let Some(first) = order("1") else { return };
    let (again, other) = (order("1").unwrap(), order("2").unwrap());
    assert_eq!(first, again);
    assert!(first.0 != other.0 && first.1 != other.1);
}
