# shellcheck shell=bash
# What the scripts that boot the lab share. Source it from the repository root.
source .ci/lib.sh

need_apt qemu-system-x86 busybox-static kmod iproute2 xz-utils ibverbs-providers
share=$(mktemp -d -t ccl-lab.XXXXXX)
trap 'rm -rf "$share"' EXIT

# share_test AS NAME [CARGO_OPTION...]: builds a test program, which guests find as $LAB_SHARE/AS.
share_test() {
    local program
    program=$(test_program "${@:2}")
    ln -s "$program" "$share/$1"
}

# lab OPTION... -- COMMAND...
lab() { tools/lab/roce-lab --share "$share" "$@"; }
