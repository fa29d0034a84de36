#!/usr/bin/env bash
# Unpacks the outside TileLang code that tl2triton is measured on, from its published packages.
# usage: bench/suites/fetch.sh DIR
#   tilelang-0.1.16                 upstream's examples and tests
#   tile_kernels-1.0.0 and -2.1.0   DeepSeek's kernels and their tests
#   fla_core-0.6.0, flash_qla-0.1.3 linear attention; they ship no tests, so drivers/ has ours
set -euo pipefail
corpus=${1:?usage: bench/suites/fetch.sh DIR}
mkdir -p "$corpus"
downloads=$(mktemp -d)
trap 'rm -rf "$downloads"' EXIT
flags=(-q --no-deps --python-version 3.12) # tile_kernels 2.1.0 is hidden from older Pythons.

for package in tilelang==0.1.16 tile_kernels==1.0.0 tile_kernels==2.1.0; do
    [ -d "$corpus/${package/==/-}" ] && continue
    python3 -m pip download "${flags[@]}" --no-binary "${package%%==*}" -d "$downloads" "$package"
    # Upstream's tests put their root on sys.path, where its unbuilt package would shadow the one under test.
    tar xzf "$downloads/${package/==/-}.tar.gz" -C "$corpus" --exclude='*/3rdparty' --exclude='tilelang-0.1.16/tilelang'
done
for package in fla_core==0.6.0 flash_qla==0.1.3; do
    [ -d "$corpus/${package/==/-}" ] && continue
    python3 -m pip install "${flags[@]}" --no-compile --only-binary :all: --target "$corpus/${package/==/-}" "$package"
done
ls -d "$corpus"/*/
