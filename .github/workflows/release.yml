# Builds a wheel and the command for each system. A tag such as v0.1.0 attaches them to a draft release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUST_VERSION: "1.95"

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The containers have an old C library, so that what is built in them runs on newer ones.
          - { name: linux-x86_64, runner: ubuntu-24.04, container: quay.io/pypa/manylinux_2_28_x86_64 }
          - { name: linux-aarch64, runner: ubuntu-24.04-arm, container: quay.io/pypa/manylinux_2_28_aarch64 }
          - { name: windows-x86_64, runner: windows-2025, suffix: .exe }
          - { name: macos-aarch64, runner: macos-15 }
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    steps:
      - uses: actions/checkout@v5
      - if: ${{ !matrix.container }}
        uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: ${{ matrix.container }}
        run: echo /opt/python/cp311-cp311/bin >>"$GITHUB_PATH"
      - uses: dtolnay/rust-toolchain@v1
        with:
          toolchain: ${{ env.RUST_VERSION }}
      - name: Build the wheel
        run: |
          python -m pip install 'maturin>=1.9.4,<2'
          maturin build --release --out dist
      - name: Build the command
        env:
          PROGRAM: kgen${{ matrix.suffix }}
          ARCHIVE: dist/kgen-${{ matrix.name }}.tar.gz
        run: |
          cargo build --release --locked
          cp "target/release/$PROGRAM" .
          "./$PROGRAM" --version
          tar czf "$ARCHIVE" "$PROGRAM" README.md LICENSE-APACHE LICENSE-MIT
      - name: Try the wheel
        run: |
          python -m pip install dist/*.whl
          kgen --version
          python -c 'import kgen; assert kgen.dequantize(kgen.quantize([1.0] * 32, "Q8_0"), "Q8_0").min() > 0.99'
      - name: Compare the tag with the version
        if: ${{ github.ref_type == 'tag' }}
        run: test "$GITHUB_REF_NAME" = "$(python -c 'import kgen; print("v" + kgen.__version__, end="")')"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist

  release:
    if: ${{ github.ref_type == 'tag' }}
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "See CHANGELOG.md." dist/*
