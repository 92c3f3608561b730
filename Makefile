# Each target first installs the Debian packages that it needs, if they are missing.

BUILD_PACKAGES = build-essential cmake libclang-dev pkg-config
GUEST_PACKAGES = qemu-system-x86 busybox-static kmod xz-utils iproute2 ibverbs-providers
TEST_PACKAGES = ibverbs-utils tshark

BYWAY = $(or $(CARGO_TARGET_DIR),target)/release/byway
# Makes Cargo run a test binary in a guest that has an RDMA device.
IN_GUEST = --config 'target."cfg(all())".runner = ["$(CURDIR)/testbed/run", "--nodes", "1", "--"]'

.PHONY: build demo demo-rdma test lint

build:
	@tools/install-packages $(BUILD_PACKAGES)
	cargo build --release --locked

demo: build
	$(BYWAY) bench --btl sm

# Emulation is slow, so this leaves out the longest messages.
demo-rdma: build
	@tools/install-packages $(GUEST_PACKAGES)
	testbed/run --net rxe -- $(BYWAY) bench --max-bytes 65536

test:
	@tools/install-packages $(BUILD_PACKAGES) $(GUEST_PACKAGES) $(TEST_PACKAGES)
	cargo test --workspace --locked
	cargo test --workspace --locked --test device --test interop --test verbs_device --test xdp \
		$(IN_GUEST) -- --ignored --test-threads 1

lint:
	@tools/install-packages $(BUILD_PACKAGES)
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
