# shellcheck shell=bash
# Builds the simulator's HIP front end. Source it from the repository root, after .ci/lib.sh.

# rocm_headers 5|6|7: installs AMD's headers of that release, and prints their folder.
# Debian has those of ROCm 5, and Triton's wheels carry the later ones.
rocm_headers() {
    local -A triton=([6]=3.4.0 [7]=3.6.0)
    local home=$CCL_CACHE/rocm-$1 headers=/usr/include
    if (($1 == 5)); then
        need_apt libamdhip64-dev >&2
    else
        headers=$home/triton/backends/amd/include
        if [[ ! -d $headers ]]; then
            need_apt unzip >&2
            python3 -m pip download --quiet --disable-pip-version-check --no-deps --dest "$home" "triton==${triton[$1]}" >&2
            unzip -q "$home"/*.whl 'triton/backends/amd/include/*' -d "$home"
            rm "$home"/*.whl
        fi
    fi
    grep -qx "#define HIP_VERSION_MAJOR $1" "$headers/hip/hip_version.h" || {
        echo "$headers lacks the headers of ROCm $1" >&2
        return 1
    }
    echo "$headers"
}

# simulated_hip 5|6|7: prints a folder for LD_LIBRARY_PATH, in which the simulator is that ROCm's runtime.
# Building any test of the root package builds the simulator itself, and must come first.
simulated_hip() {
    local folder headers
    need_pip sim-gpu nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-cuda-runtime-cu12==12.9.79 >&2
    headers=$(rocm_headers "$1") || return
    folder=$(realpath "${CARGO_TARGET_DIR:-target}")/debug/sim-rocm$1
    mkdir -p "$folder"
    cc -shared -fPIC -Wall -Werror -D__HIP_PLATFORM_AMD__ -isystem "$headers" \
        -isystem "$CCL_CACHE"/sim-gpu/lib/python*/site-packages/nvidia/cuda_runtime/include \
        tools/sim-gpu/hip/runtime.c -o "$folder/libamdhip64.so" \
        -Wl,-z,defs,-rpath,"$folder/../deps" -L "$folder/../deps" -lccl_sim_gpu || return
    echo "$folder"
}
