# Each target first installs the Debian packages that it needs, if they are missing.

BUILD_PACKAGES = build-essential
GUEST_PACKAGES = qemu-system-x86 busybox-static kmod xz-utils iproute2 ibverbs-providers
OFI_PACKAGES = libfabric-dev libclang-dev
TEST_PACKAGES = cmake pkgconf ibverbs-utils libibverbs-dev tshark valgrind openmpi-bin libopenmpi-dev hpcc netpipe-openmpi
ARM_PACKAGES = gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user iproute2 libibverbs-dev tshark

PREFIX ?= /usr/local
FUZZ_SECONDS ?= 300
TARGET = $(or $(CARGO_TARGET_DIR),target)
BYWAY = $(TARGET)/release/byway
PROVIDER = $(TARGET)/release/libbyway-fi.so
ECOSYSTEM = $(TARGET)/ecosystem
# The virtual environment of the Python tests and lints.
VENV = $(TARGET)/python
# The Python that is not a test, and so has its types checked.
TYPED_PYTHON = $(wildcard bindings/python/backend bindings/python/byway bindings/python/_byway_torch compare/*.py examples/*.py) tools/test-cuda
# The Python package, with the extension that the dev profile builds.
DEV_PACKAGE = $(TARGET)/debug/python
# The interpreter provides the extension's symbols, so that needs no libpython.
export PYO3_BUILD_EXTENSION_MODULE = 1
NIXL_PLUGIN = $(TARGET)/release/libplugin_BYWAY.so
# The plug-in refuses any other release of NIXL, and `test-ecosystem` tests it on each of these.
NIXL_RELEASES = 1.0.0 1.0.1 1.1.0 1.2.0 1.3.0 1.3.1 1.3.2 1.4.0 1.4.1 1.5.0 1.5.1 1.5.2
# Builds the plug-in in folder $1, over the C library's archive there. NIXL may unload a plug-in
# whose threads have yet to end, hence `nodelete`.
link_nixl = $(CXX) -std=c++17 -O2 -Wall -Wextra $(WERROR) -fPIC -shared -fvisibility=hidden \
	-Ibindings/c/include -DNIXL_RELEASES='"$(NIXL_RELEASES)"' $(CXXFLAGS) bindings/nixl/src/*.cpp \
	$1/libbyway_c.a -o $1/libplugin_BYWAY.so -lpthread -ldl -lm $(LDFLAGS) \
	-Wl,--version-script=bindings/nixl/exports.map,--gc-sections,--strip-debug,-z,defs,-z,nodelete
# Runs the tests $3 of the plug-in in folder $1 on release $2 of NIXL.
test_nixl = tools/install-python $(TARGET)/nixl/$2 --no-deps nixl-cu12==$2 && \
	NIXL_PLUGIN_DIR=$(abspath $1) PYTHONPATH=$$(realpath $(TARGET)/nixl/$2/lib/*/site-packages) \
	$(VENV)/bin/pytest --quiet bindings/nixl/tests/$3 $(PYTEST)
# Makes Cargo run a test binary in a guest that has an RDMA device.
IN_GUEST = --config 'target."cfg(all())".runner = ["$(CURDIR)/testbed/run", "--nodes", "1", "--"]'
# Installs a shell's completions in a file under `share`.
complete = $(BYWAY) completions $1 | install -D -m 644 /dev/stdin "$$INSTALL_ROOT/share/$2"

.PHONY: build ofi c install demo demo-rdma test-tools test test-devices test-instructions test-arm test-ecosystem test-packages compare lint fuzz

build:
	@tools/install-packages $(BUILD_PACKAGES)
	cargo build --release --locked

# Naming one kind of library lets Cargo optimise across crates.
ofi: build
	@tools/install-packages $(OFI_PACKAGES)
	cargo rustc --release --locked --package byway-ofi --crate-type cdylib
	ln -f $(TARGET)/release/libbyway_provider.so $(PROVIDER)

# One pass of the optimiser gives both libraries.
c:
	@tools/install-packages $(BUILD_PACKAGES)
	cargo rustc --release --locked --package byway-c --crate-type cdylib,staticlib
	bindings/c/install $(TARGET)/release $(TARGET)/release/c

.PHONY: mpi

mpi: build
	cargo rustc --release --locked --package byway-mpi --crate-type cdylib
	cargo rustc --release --locked --package byway-mpi-abi --crate-type cdylib
	bindings/mpi/install $(TARGET)/release $(TARGET)/release/mpi

.PHONY: cxx nixl test-nixl test-nixl-releases

# Comes first, so that a system without apt learns of this before the long build.
cxx:
	@tools/install-packages $(BUILD_PACKAGES)
	@$(CXX) --version >/dev/null || \
		{ echo "The NIXL back end needs a C++ compiler. Install g++, or name another in CXX." >&2; exit 1; }

nixl: cxx c
	$(call link_nixl,$(TARGET)/release)

# The shell gets the folder from its environment, so any name will do. It does not expand a `~` there.
install: export INSTALL_ROOT = $(DESTDIR)$(if $(filter ~ ~/%,$(firstword $(PREFIX))),$(HOME)$(PREFIX:~%=%),$(PREFIX))
install: cxx ofi c mpi nixl
	bindings/c/install $(TARGET)/release "$$INSTALL_ROOT"
	bindings/mpi/install $(TARGET)/release "$$INSTALL_ROOT/lib/byway/mpi"
	install -D $(BYWAY) "$$INSTALL_ROOT/bin/byway"
	install -D -m 644 $(PROVIDER) "$$INSTALL_ROOT/lib/byway/libbyway-fi.so"
	install -D -m 644 $(NIXL_PLUGIN) "$$INSTALL_ROOT/lib/byway/libplugin_BYWAY.so"
	$(call complete,bash,bash-completion/completions/byway)
	$(call complete,zsh,zsh/site-functions/_byway)
	$(call complete,fish,fish/vendor_completions.d/byway.fish)

.PHONY: wheel test-python

wheel:
	@tools/install-packages $(BUILD_PACKAGES) python3
	@tools/install-python $(TARGET)/maturin maturin==1.17.3
	rm -f $(TARGET)/wheels/byway-*.whl
	$(TARGET)/maturin/bin/python bindings/python/backend/byway_build.py \
		$(TARGET)/maturin/bin/maturin build --release --out $(TARGET)/wheels

demo: build
	$(BYWAY) bench --btl sm

# Emulation is slow, so this leaves out the longest messages.
demo-rdma: build
	@tools/install-packages $(GUEST_PACKAGES)
	testbed/run --net rxe -- $(BYWAY) bench --max-bytes 65536

test-tools:
	@tools/install-packages $(BUILD_PACKAGES) $(OFI_PACKAGES) $(GUEST_PACKAGES) $(TEST_PACKAGES) python3
	@tools/install-python $(VENV)

test: test-tools
	RUSTDOC=$(CURDIR)/tools/rustdoc cargo test --workspace --locked
	cargo build --workspace --lib --examples --locked
	$(MAKE) --jobs 2 --output-sync test-devices test-python test-nixl

# One guest runs at a time, which leaves a core for the bindings' tests.
test-devices:
	cargo test --workspace --locked --test device --test interop --test verbs_device --test xdp \
		$(IN_GUEST) -- --ignored --test-threads 1 --skip variants::

# With the examples, Cargo picks the features that `cargo test` does, and builds nothing twice.
test-python test-nixl: CRATES ?= --workspace --lib --examples
test-python:
	@tools/install-packages $(BUILD_PACKAGES) python3
	@tools/install-python $(VENV)
	cargo build $(CRATES) --locked
	rm -rf $(DEV_PACKAGE) && mkdir $(DEV_PACKAGE) && cp -R bindings/python/byway $(DEV_PACKAGE)
	ln $(TARGET)/debug/libbyway_python.so $(DEV_PACKAGE)/byway/_native.abi3.so
	PYTHONPATH=$(abspath $(DEV_PACKAGE)) $(VENV)/bin/pytest --quiet bindings/python/tests $(PYTEST)

# A newer compiler's warnings must not stop a user's build.
test-nixl: WERROR = -Werror
test-nixl:
	@tools/install-packages $(BUILD_PACKAGES) python3 iproute2
	@tools/install-python $(VENV)
	cargo build $(CRATES) --locked
	$(call link_nixl,$(TARGET)/debug)
	$(call test_nixl,$(TARGET)/debug,$(lastword $(NIXL_RELEASES)))

# Fails if a fast path takes more instructions than its ceiling.
test-instructions:
	@tools/install-packages $(BUILD_PACKAGES)
	compare/instructions

# Cross-compiles for 64-bit Arm, and runs the tests under qemu-user. Needs micromamba.
test-arm:
	@tools/install-packages $(BUILD_PACKAGES) $(OFI_PACKAGES) $(ARM_PACKAGES)
	tools/test-arm

.PHONY: test-gpu

# Needs a GPU. The suite that it leaves in $(TARGET)/gpu-suite also runs on a machine with no Rust.
test-gpu:
	@tools/install-packages $(BUILD_PACKAGES)
	tools/build-gpu-suite
	$(TARGET)/gpu-suite/run

# Needs micromamba, and for Slurm, root.
test-ecosystem: test-tools
	cargo test --workspace --locked --test command -- --ignored guests::check_passes roce::check_passes
	cargo test --workspace --locked --test interop $(IN_GUEST) -- --ignored --test-threads 1 variants::
	$(MAKE) install DESTDIR= PREFIX=$(ECOSYSTEM)/byway
	tools/test-cuda $(ECOSYSTEM)/cuda
	tools/install-ecosystem $(ECOSYSTEM)
	tools/install-dpdk $(TARGET)/dpdk
	cargo test --workspace --locked --test ecosystem -- --test-threads 1
	$(MAKE) test-nixl-releases PLUGINS=$(ECOSYSTEM)/byway/lib/byway
	$(MAKE) wheel
	tools/test-wheel $(ECOSYSTEM)/torch $(TARGET)/wheels/byway-*.whl

# Runs the plug-in that is in PLUGINS on every release that it accepts, and on one that it refuses.
test-nixl-releases: PLUGINS ?= $(TARGET)/release
test-nixl-releases:
	@tools/install-packages python3 iproute2
	@tools/install-python $(VENV)
	for release in $(NIXL_RELEASES); do $(call test_nixl,$(PLUGINS),$$release) || exit; done
	$(call test_nixl,$(PLUGINS),0.10.1,old_release.py)
	export NIXL_TEST_KILLS=100; $(call test_nixl,$(PLUGINS),$(lastword $(NIXL_RELEASES)),test_failures.py)

test-packages:
	@tools/install-packages $(BUILD_PACKAGES) $(OFI_PACKAGES)
	tools/test-packages

# The figures of docs/performance.md. Needs micromamba, root, and an idle machine for half an hour.
# A suite that misses a target does not stop the rest.
compare: ofi mpi
	@tools/install-packages $(GUEST_PACKAGES) python3
	-compare/ratios sm --svg $(TARGET)/ratios.svg
	-compare/ratios tcp
	-compare/ratios registered
	-compare/ratios mpi
	-compare/ratios provider
	-compare/ratios growth --rounds 3
	-compare/instructions
	-compare/c
	-compare/mpi-cost
	-compare/ping_pong
	-compare/torch
	-compare/pages
	-compare/page-cost
	-compare/card
	-compare/vhost $(BYWAY)
	compare/rxe $(BYWAY)
	-compare/engine $(BYWAY)
	compare/engine $(BYWAY) --guests
	cargo test --locked --package byway-verbs --lib congestion -- --nocapture
	compare/forwarding $(BYWAY)

lint:
	@tools/install-packages $(BUILD_PACKAGES) $(OFI_PACKAGES)
	@tools/install-python $(VENV)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(if $(TYPED_PYTHON),$(VENV)/bin/mypy $(TYPED_PYTHON))
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --workspace --no-deps --locked
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cp Cargo.lock fuzz
	cargo clippy --manifest-path fuzz/Cargo.toml --target-dir $(TARGET) --no-default-features -- -D warnings

# Each target runs for FUZZ_SECONDS. It needs `cargo install cargo-fuzz`.
fuzz:
	@tools/install-packages $(BUILD_PACKAGES)
	cp Cargo.lock fuzz
	for target in $$(cargo fuzz list); do \
		cargo fuzz run --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) -timeout=60 || exit; \
	done
