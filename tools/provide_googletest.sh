#!/usr/bin/env bash
# Usage: provide_googletest.sh PREFIX
# Builds GoogleTest into PREFIX unless the system or PREFIX has it. The sources come from the distribution's package
# where there is apt, which needs no root, and otherwise from GitHub.
set -euo pipefail

prefix=$1
[[ -f $prefix/include/gtest/gtest.h ]] && exit
"${CXX:-c++}" -std=c++20 -E -x c++ - <<<'#include <gtest/gtest.h>' &>/dev/null && exit

echo "Building GoogleTest into $prefix"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if command -v apt-get >/dev/null && (cd "$work" && apt-get download googletest); then
  dpkg-deb --extract "$work"/googletest_*.deb "$work"
  sources=$work/usr/src/googletest
else
  curl -fsSL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz | tar -xzC "$work"
  sources=$work/googletest-1.15.2
fi
cmake -S "$sources" -B "$work/build" -G Ninja -Wno-deprecated -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$prefix"
cmake --build "$work/build" --target install
