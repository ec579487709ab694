#!/bin/bash
# Builds target/Milane.xcframework for macOS, iOS and the iOS simulator, with no private API.
# Needs a Mac with Xcode, and rustup.
set -euo pipefail
cd "$(dirname "$0")/../.."

export MACOSX_DEPLOYMENT_TARGET=15.0 IPHONEOS_DEPLOYMENT_TARGET=18.0
slices=()
for target in aarch64-apple-darwin aarch64-apple-ios aarch64-apple-ios-sim; do
    rustup target add "$target"
    cargo rustc --locked --release -p milane-c --crate-type staticlib --target "$target" \
        --no-default-features --features catch-exceptions
    library="target/$target/release/libmilane_c.a"
    if LC_ALL=C grep -q -E '_ANE|AppleNeuralEngine|IOReportCreate' "$library"; then
        echo "$library names a private API" >&2
        exit 1
    fi
    slices+=(-library "$library" -headers crates/milane-c/include)
done
rm -rf target/Milane.xcframework
xcodebuild -create-xcframework "${slices[@]}" -output target/Milane.xcframework
