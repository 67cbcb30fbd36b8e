# shellcheck shell=bash
# What the scripts that boot the lab share. Source it from the repository root.
source .ci/lib.sh

need_apt qemu-system-x86 busybox-static kmod iproute2 xz-utils ibverbs-providers
share=$(mktemp -d -t ccl-lab.XXXXXX)
trap 'rm -rf "$share"' EXIT

# build_test NAME CARGO-ARGUMENT...: builds one test program, which guests find as $LAB_SHARE/NAME.
build_test() {
    local name=$1 program
    shift
    program=$(cargo test --no-run --message-format json-render-diagnostics "$@" |
        sed -n 's/.*"kind":\["test"\].*"executable":"\([^"]*\)".*/\1/p')
    ln -s "$program" "$share/$name"
}

# lab OPTION... -- COMMAND...
lab() { tools/lab/roce-lab --share "$share" "$@"; }
