#!/usr/bin/env bash
# Runs tests on another platform or Python, from Debian on x86-64. See docs/platforms.md.
set -euo pipefail
cd "$(dirname "$0")/.."

usage() {
    echo "usage: $0 {aarch64|windows|python3.14|python3.14t} [pytest's arguments]" >&2
    exit 2
}

need() {
    command -v "$1" >/dev/null || { echo "$0: $1 is missing: install $2" >&2; exit 1; }
}

# numba, numpy and the test extra. pip would judge setup.cfg's platform markers by the host.
mapfile -t PACKAGES < <(sed -nE '/^test =/,/^bench =/s/^ +//p' setup.cfg)
PACKAGES+=(numba numpy threadpoolctl)

# Takes a folder, a version of Python, and more arguments for pip.
install_wheels() {
    python3 -m pip install -q --no-compile --no-warn-conflicts --only-binary :all: \
        --target "$1" --python-version "$2" "${@:3}" "${PACKAGES[@]}"
}

set_up_aarch64() {
    need qemu-aarch64-static "Debian's qemu-user-static"
    # An apt state of its own leaves the system's packages alone.
    mkdir -p "$home"/apt/{lists,archives}/partial
    touch "$home/apt/status"
    local apt=(
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures::=arm64
        -o "Dir::State=$home/apt" -o "Dir::State::status=$home/apt/status"
        -o "Dir::Cache=$home/apt" -o "APT::Sandbox::User=$(id -un)"
    )
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6 libgomp1
    for package in "$home"/apt/archives/*.deb; do dpkg-deb -x "$package" "$home/root"; done
    install_wheels "$home/root/usr/lib/python3/dist-packages" \
        "$(readlink "$home/root/usr/bin/python3" | tr -d a-z)" \
        --platform=manylinux{2014,_2_27,_2_28}_aarch64
    # This script becomes sys.executable, so a test's child processes are emulated too.
    cat >"$home/python" <<END
#!/bin/sh
export PYTHONHOME="$home/root/usr" QEMU_CPU="\${QEMU_CPU:-neoverse-n1}"
export PYTHONPATH="\${PYTHONPATH:-.}:$home/root/usr/lib/python3/dist-packages"
exec qemu-aarch64-static -L "$home/root" -0 "\$0" "$home/root/usr/bin/python3" "\$@"
END
}

set_up_windows() {
    need wine "Debian's wine and wine64"
    conda_python --platform win-64 python=3.12
    rm "$home/env/DLLs/_wmi.pyd"  # with which platform.machine() aborts Wine 8
    export WINEPREFIX=$home/wine WINEDEBUG=-all
    wine winecfg -v win10
    install_wheels "$home/env/Lib/site-packages" 3.12 --platform=win_amd64 colorama tbb tzdata
    cp -r "$home/env/Lib/site-packages/Library" "$home/env"  # where pip on Windows puts TBB
    # The C library is Microsoft's own, which comes with conda's Python, and not Wine's.
    cat >"$home/python" <<END
#!/bin/sh
export WINEPREFIX="$home/wine" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d"
export WINEPATH="Z:$home/env/Library/bin"
exec wine "$home/env/python.exe" "\$@"
END
}

set_up_native() {
    conda_python "$@" pip
    "$home/env/bin/python" -m pip install -q --no-compile "${PACKAGES[@]}" tbb
    printf '#!/bin/sh\nexec "%s" "$@"\n' "$home/env/bin/python" >"$home/python"
}

conda_python() {
    need micromamba micromamba
    micromamba create -q -y -r "$home/mamba" -p "$home/env" -c conda-forge "$@"
}

case ${1:-} in
    aarch64 | windows) set_up=("set_up_$1") ;;
    python3.14) set_up=(set_up_native "python=3.14.*=*_cp314") ;;
    python3.14t) set_up=(set_up_native "python=3.14.*=*_cp314t") ;;
    *) usage ;;
esac
home=${XDG_CACHE_HOME:-$HOME/.cache}/opskit-platforms/$1
shift
unset OPSKIT_ENGINE PYTHONPATH PYTHONDONTWRITEBYTECODE
if [ ! -x "$home/python" ]; then
    rm -rf "$home"  # what an interrupted run has left
    mkdir -p "$home"
    "${set_up[@]}"
    chmod +x "$home/python"
fi

[ $# -gt 0 ] || set -- tests/{kernels,random} -k "digest or pinned or known_answer"
export OPSKIT_CACHE_DIR=$home/kernels
# Windows' Python cannot start with a Unix file as a standard stream.
"$home/python" -m pytest -p no:cacheprovider "$@" </dev/null 2>&1 | cat
