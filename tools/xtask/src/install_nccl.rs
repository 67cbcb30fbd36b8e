//! `cargo xtask install-nccl`: builds libnccl, and lays it out as NCCL's own packages do.

use std::os::unix::fs::symlink;
use std::path::{self, Path};
use std::process::Stdio;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub fn run(prefix: &Path, dev: bool) -> Result<()> {
    let prefix = path::absolute(prefix)?;
    let failure = || format!("cannot install into {}", prefix.display());
    for folder in ["include", "lib/pkgconfig"] {
        fs::create_dir_all(prefix.join(folder)).with_context(failure)?;
    }
    let header = fs::read_to_string(crate::repository().join("bindings/nccl/include/nccl.h"))?;
    let part = |name: &str| {
        let value = header.lines().find_map(|line| line.strip_prefix(&format!("#define {name} ")));
        value.with_context(|| format!("nccl.h does not define {name}"))
    };
    let version = [part("NCCL_MAJOR")?, part("NCCL_MINOR")?, part("NCCL_PATCH")?].join(".");
    lay_out(&prefix, Path::new(&build(dev)?), &header, &version).with_context(failure)?;
    println!("installed libnccl.so.2, nccl.h and nccl.pc in {}", prefix.display());
    Ok(())
}

/// Returns the library's path.
fn build(dev: bool) -> Result<String> {
    let output = crate::cargo()
        .current_dir(crate::repository())
        .args(["build", "--package", "ccl-nccl", "--message-format", "json-render-diagnostics"])
        .args(["--profile", if dev { "dev" } else { "release" }])
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .filter_map(|message| message.ok()?["filenames"].as_array().cloned())
        .flatten()
        .find_map(|file| Some(file.as_str().filter(|file| file.ends_with("/libnccl.so"))?.into()))
        .context("Cargo built no libnccl.so")
}

fn lay_out(prefix: &Path, library: &Path, header: &str, version: &str) -> io::Result<()> {
    replace(&prefix.join("lib/libnccl.so.2"), |path| fs::copy(library, path).map(drop))?;
    replace(&prefix.join("lib/libnccl.so"), |path| symlink("libnccl.so.2", path))?;
    replace(&prefix.join("include/nccl.h"), |path| fs::write(path, header))?;
    let package = format!(
        "prefix=${{pcfiledir}}/../..\n\
         libdir=${{prefix}}/lib\n\
         includedir=${{prefix}}/include\n\n\
         Name: nccl\n\
         Description: NCCL's C API on top of ccl {}\n\
         Version: {version}\n\
         Libs: -L${{libdir}} -lnccl\n\
         Cflags: -I${{includedir}}\n",
        env!("CARGO_PKG_VERSION")
    );
    replace(&prefix.join("lib/pkgconfig/nccl.pc"), |path| fs::write(path, package))
}

/// Writing in place would crash programs that have the old file mapped, and would follow a link to
/// NVIDIA's library.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let draft = path.with_file_name(format!(".ccl-{}", std::process::id()));
    make(&draft)?;
    fs::rename(draft, path)
}
