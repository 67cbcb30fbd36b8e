//! Compiles the kernel to the committed bundle of AMD code objects, and checks their machine code.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

const BUNDLE: &str = "ccl-hip/src/walk.hipfb";
/// The first of Debian's that knows gfx950.
const COMPILER: &str = "clang-22";
/// Each with what a system-scope release and acquire need of its caches, by LLVM's AMDGPU memory model.
const ARCHITECTURES: [(&str, &[&str]); 3] = [
    ("gfx90a", &["buffer_wbl2", "buffer_invl2", "buffer_wbinvl1_vol"]),
    ("gfx942", &["buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1"]),
    ("gfx950", &["buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1"]),
];
/// As in the PTX: nine loops with six 128-bit loads and four stores each.
const WIDE_LOADS: usize = 9 * 6;
const WIDE_STORES: usize = 9 * 4;

/// With `check`, fails instead of rewriting a stale bundle.
pub fn run(check: bool) -> Result<()> {
    let targets = ARCHITECTURES.map(|(name, _)| format!("--offload-arch={name}"));
    let bundle = compile(&targets.each_ref().map(String::as_str))?;
    let path = crate::repository().join(BUNDLE);
    if check {
        ensure!(fs::read(&path)? == bundle, "{BUNDLE} is stale: run `cargo xtask kernels`");
    } else {
        fs::write(&path, &bundle)?;
    }
    println!("{BUNDLE}: {} KiB", bundle.len() / 1024);
    for (target, (name, cache_operations)) in targets.iter().zip(ARCHITECTURES) {
        let assembly = String::from_utf8(compile(&[target, "-S", "--no-gpu-bundle-output"])?)?;
        check_instructions(&assembly, cache_operations).context(name)?;
        println!("{name}: no spills, {} vector registers", field(&assembly, ".vgpr_count:")?);
    }
    Ok(())
}

fn compile(options: &[&str]) -> Result<Vec<u8>> {
    let product = std::env::current_exe()?.with_file_name("walk.amd");
    let mut clang = Command::new(COMPILER);
    clang.current_dir(crate::repository().join("ccl-gpu/kernel"));
    clang.args(["-x", "hip", "--cuda-device-only", "-nogpulib", "-nogpuinc", "-std=c++17", "-O3"]);
    // ROCm 5, 6 and 7 all load version 4. A fused multiply-add would round differently from the host.
    clang.args(["-mcode-object-version=4", "-ffp-contract=off", "-Werror"]);
    // Neither the source's path nor the compiler's revision may show in the product.
    clang.args(["-fuse-cuid=none", "-fno-ident"]);
    let output = clang.args(options).arg("walk.cu").arg("-o").arg(&product).output();
    let output = output.with_context(|| {
        format!("cannot run {COMPILER}: install Debian's clang-22, clang-tools-22 and lld-22")
    })?;
    ensure!(output.status.success(), "clang says:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(fs::read(product)?)
}

fn check_instructions(assembly: &str, cache_operations: &[&str]) -> Result<()> {
    for (name, wanted) in [
        (".wavefront_size:", "64"),
        (".private_segment_fixed_size:", "0"),
        (".vgpr_spill_count:", "0"),
        (".sgpr_spill_count:", "0"),
        // Subnormals are kept.
        (".amdhsa_float_denorm_mode_32", "3"),
        (".amdhsa_float_denorm_mode_16_64", "3"),
    ] {
        let found = field(assembly, name)?;
        ensure!(found == wanted, "{name} is {found}, not {wanted}");
    }
    for operation in cache_operations {
        let is_there = assembly.lines().any(|line| line.trim() == *operation);
        ensure!(is_there, "the kernel has no `{operation}`");
    }
    for (opcode, least) in [("_load_dwordx4 v", WIDE_LOADS), ("_store_dwordx4 v", WIDE_STORES)] {
        let count = assembly.matches(opcode).count();
        ensure!(count >= least, "the kernel has `{opcode}` {count} times, not {least}");
    }
    ensure!(!assembly.contains("_mix"), "the kernel fuses arithmetic with a conversion");
    // On gfx942 these mean another format than ours.
    for format in ["_fp8", "_bf8"] {
        ensure!(!assembly.contains(format), "the kernel has a `{format}` instruction");
    }
    Ok(())
}

fn field<'a>(assembly: &'a str, name: &str) -> Result<&'a str> {
    let value = assembly.lines().find_map(|line| line.trim().strip_prefix(name));
    Ok(value.with_context(|| format!("the assembly has no {name}"))?.trim())
}
