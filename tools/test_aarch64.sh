#!/usr/bin/env bash
# Runs tests of generated code on an emulated AArch64: Debian's arm64 Python, with arm64 wheels, under qemu-user.
# Needs Debian or Ubuntu with qemu-user installed. Nothing is installed on the system; it all goes in build/aarch64.
set -euo pipefail
cd "$(dirname "$0")/.."
root="${AARCH64_ROOT:-$PWD/build/aarch64}"

if [ ! -e "$root/ready" ]; then
  mkdir -p "$root"/apt/{lists,archives}/partial
  touch "$root/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::Lists="$root/apt/lists"
    -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt" -o Debug::NoLocking=1)
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6
  for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
  version=$(basename "$(readlink -f "$root/usr/bin/python3")")
  python3 -m pip install --quiet --target "$root/wheels" --only-binary :all: --python-version "${version#python}" \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
    numpy llvmlite "ml_dtypes!=0.7.0" onnx hypothesis pytest
  touch "$root/ready"
fi

[ $# -gt 0 ] || set -- tests/native/test_{random_graphs,fusion,bytes,packed_weights}.py -k "not avx512"
# The Cortex-A76 has the dot product of bytes, and the tests' baseline target does without it.
PYTHONPATH="$root/wheels:src" qemu-aarch64 -cpu cortex-a76 -L "$root" "$root/usr/bin/python3" -m pytest -p no:cacheprovider "$@"
