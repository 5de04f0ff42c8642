#!/usr/bin/env bash
# Installs what the tests compare against into DIR: real Caffe 1.0.0, and OpenCV 4 for the SSD layers.
# Prints the variables that point the tests at them. Needs micromamba, on Linux x86-64; about 2.3 GB.
#
#   eval "$(tools/install_oracles.sh ~/.cache/caffe-repro)"
set -euo pipefail
mkdir -p "${1:?usage: install_oracles.sh DIR}"
dir=$(realpath "$1")

install() {
  if [ ! -e "$dir/caffe/.ready" ]; then
    rm -rf "$dir/caffe" "$dir/caffe-opencv"
    micromamba create -y -q -p "$dir/caffe" -c conda-forge 'caffe=1.0=py36h3167481_210'
    # That build links against OpenCV 4.2, which cannot be solved into the same environment.
    micromamba create -y -q -p "$dir/caffe-opencv" -c conda-forge 'libopencv=4.2'
    ln -s "$dir"/caffe-opencv/lib/libopencv_*.so.4.2 "$dir/caffe/lib/"
    touch "$dir/caffe/.ready"
  fi
  if [ ! -e "$dir/opencv4/.ready" ]; then
    python3 -m venv --clear "$dir/opencv4"
    "$dir/opencv4/bin/pip" install -q 'opencv-python-headless>=4.11,<5'
    touch "$dir/opencv4/.ready"
  fi
}

install >&2
printf 'export CAFFE_PYTHON=%q OPENCV4_PYTHON=%q\n' "$dir/caffe/bin/python" "$dir/opencv4/bin/python"
