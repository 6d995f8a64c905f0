#!/usr/bin/env bash
# Checks this checkout on a platform that the machine does not have. See docs/platforms.md.
set -euo pipefail

usage() {
  cat <<'END'
usage: scripts/emulate.sh [--cache FOLDER] windows|arm [PYTHON_ARGUMENT...]

Runs `headwise doctor` and tests/portable on Windows Python under Wine, or on Arm Linux Python
under QEMU. Given arguments, it runs that Python with them instead, in the checkout.
FOLDER keeps the downloads and the compiled kernels between runs. The default is build/emulate.
END
}

fail() {
  echo "emulate.sh: $*" >&2
  exit 1
}

# need_debian PROGRAM PACKAGE...
need_debian() {
  command -v "$1" >/dev/null && return
  shift
  ((EUID == 0)) || fail "$platform needs Debian packages. Run: sudo apt-get install $*"
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq --yes --no-install-recommends install "$@"
}

# fetch_wheels PIP_ARGUMENT...: headwise's dependencies and pytest, built for the guest.
fetch_wheels() {
  local wanted
  wanted=$("$host_python" -c '
import tomllib
with open("pyproject.toml", "rb") as file:
    print(*tomllib.load(file)["project"]["dependencies"], "pytest", sep="\n")')
  [[ -f $home/wheels.done && $(<"$home/wheels.done") == "$wanted $*" ]] && return
  rm -rf "$home/wheels" "$home/wheels.done"
  echo "$wanted" >"$home/requirements.txt"
  [[ -x $cache/pip/bin/pip ]] || "$host_python" -m venv "$cache/pip"
  "$cache/pip/bin/pip" install --quiet --no-compile --only-binary :all: \
    --target "$home/wheels" --requirement "$home/requirements.txt" "$@"
  echo "$wanted $*" >"$home/wheels.done"
}

set_up_windows() {
  [[ -f $home/system.done ]] || command -v micromamba >/dev/null ||
    fail "micromamba is not on PATH. It fetches Python for Windows, from conda-forge."
  need_debian "$wine" wine wine64
  export WINEPREFIX=$home/wine WINEDEBUG=${WINEDEBUG:--all}
  # NumPy calls crealf, which Wine's C runtime lacks, so prefer Microsoft's, which conda brings.
  # The rest turns off the prompts for Mono and Gecko, and the debugger, which waits for input.
  export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml=;winedbg.exe="
  if [[ ! -f $home/system.done ]]; then
    rm -rf "$home/system" "$WINEPREFIX"
    micromamba create --quiet --yes --root-prefix "$home/conda" --prefix "$home/system" \
      --override-channels --channel conda-forge --platform win-64 python=3.12
    # Wine 8 crashes on the WMI query in platform.machine(), which also works without WMI.
    rm "$home/system/DLLs/_wmi.pyd"
    "$wine" wineboot --init
    "$wine" winecfg -v win10
    touch "$home/system.done"
  fi
  # pip reads environment markers for the host, and so would leave out colorama.
  # Recent releases of Typer bring pydantic, whose DLL Wine 8 cannot load.
  fetch_wheels --platform win_amd64 --python-version 3.12 colorama "typer==0.16.0"
}

python_on_windows() {
  # Under Wine 8, Python fails to start if a standard stream is a file. So make both pipes.
  {
    WINEPATH="Z:$home/system/Library/bin" PYTHONPATH="Z:$PWD/src;Z:$home/wheels" \
      PYTHONPYCACHEPREFIX="Z:$home/bytecode" NUMBA_CACHE_DIR="Z:$home/kernels" \
      "$wine" "$home/system/python.exe" "$@" 2>&1 1>&4 4>&- | cat 1>&2
  } 4>&1 | cat
}

set_up_arm() {
  need_debian qemu-aarch64 qemu-user
  if [[ ! -f $home/system.done ]]; then
    rm -rf "$home/system" "$home/apt"
    mkdir -p "$home/apt/lists/partial" "$home/apt/archives/partial"
    # An apt state of its own, with nothing installed: the host's stays as it is, and every
    # library that Python needs is downloaded.
    cat >"$home/apt/config" <<END
APT::Architecture "arm64";
#clear APT::Architectures;
APT::Architectures { "arm64"; };
APT::Install-Recommends "false";
Dir::Cache "$home/apt";
Dir::State "$home/apt";
Dir::State::status "/dev/null";
END
    apt-get -qq --config-file "$home/apt/config" update
    apt-get -qq --config-file "$home/apt/config" --yes --download-only \
      install python3.11 libgomp1 libstdc++6
    find "$home/apt/archives" -name '*.deb' -print0 |
      xargs -0 -I{} dpkg-deb --extract {} "$home/system"
    touch "$home/system.done"
  fi
  fetch_wheels --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --python-version 3.11
}

python_on_arm() {
  # Neoverse N1 is Graviton 2's core: NEON, and no SVE.
  PYTHONHOME=$home/system/usr PYTHONPATH=$PWD/src:$home/wheels \
    PYTHONPYCACHEPREFIX=$home/bytecode NUMBA_CACHE_DIR=$home/kernels \
    qemu-aarch64 -cpu "${QEMU_CPU:-neoverse-n1}" -L "$home/system" \
    "$home/system/usr/bin/python3.11" "$@"
}

checkout=$(realpath "$(dirname "$0")/..")
cache=$checkout/build/emulate
if [[ ${1:-} == --cache && -n ${2:-} ]]; then
  cache=$(realpath --canonicalize-missing "$2")
  shift 2
fi
case ${1:-} in
  windows | arm) platform=$1 && shift ;;
  -h | --help) usage && exit 0 ;;
  *) usage >&2 && exit 2 ;;
esac
if [[ $(uname -m) != x86_64 ]] || ! command -v apt-get >/dev/null; then
  fail "this needs Debian 12 on x86-64"
fi

host_python=${PYTHON:-python3}
wine=/usr/lib/wine/wine64
home=$cache/$platform
mkdir -p "$home"
cd "$checkout"
# Emulated, compiling the imports again on each start would be slow.
unset PYTHONDONTWRITEBYTECODE PYTHONPATH

"set_up_$platform" </dev/null >&2
if (($#)); then
  "python_on_$platform" "$@"
else
  "python_on_$platform" -m headwise doctor </dev/null
  # tests/conftest.py needs Hypothesis, which these tests do not.
  "python_on_$platform" -m pytest --confcutdir tests/portable -p no:cacheprovider tests/portable \
    </dev/null
fi
