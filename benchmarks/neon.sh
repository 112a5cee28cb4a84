#!/usr/bin/env bash
# Checks the results of the NEON loops on another processor, by running their tests under qemu.
# Needs Debian 12 with gcc-aarch64-linux-gnu and qemu-user. It says nothing about their speed.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Python for Arm, unpacked here; the system's own packages are not touched.
mkdir -p lists/partial cache
touch status
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
     -o Dir::State::Lists="$work/lists" -o Dir::State::status="$work/status" -o Dir::Cache="$work/cache")
"${apt[@]}" update
"${apt[@]}" download python3.11-minimal libpython3.11-{minimal,stdlib,dev} libc6 libstdc++6 libgcc-s1 \
    zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5 libuuid1
for package in *.deb; do dpkg -x "$package" root; done
python3 -m pip install -q --target site --python-version 3.11 --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy ml_dtypes pytest

cp -r "$project/src/tensordiff" site/
find site/tensordiff -name '*.so' -delete
build() {
    aarch64-linux-gnu-gcc -shared -fPIC -O3 -Wall -ffp-contract=off -DPy_LIMITED_API=0x030B0000 \
        -Iroot/usr/include/python3.11 -idirafter root/usr/include "site/tensordiff/$1" -o "site/tensordiff/$2"
}
build _kernel/c/module.c _kernel/_kernel.abi3.so
build _tensor/moves.c _tensor/_moves.abi3.so

cp "$project/tests/kernel/test_kernel_loops.py" .
python=(qemu-aarch64 -L root -E PYTHONPATH=site root/usr/bin/python3.11)
"${python[@]}" -c 'from tensordiff._kernel import native; assert native.IN_USE == "neon"'
"${python[@]}" -m pytest -q -k 'neon or portable' test_kernel_loops.py
