PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
NATIVE_PACKAGES := $(shell cat tests/native/debian-packages.txt)

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test lint bench native-tools

demo: $(INSTALLED)
	$(BIN)/anyreel generate "a red circle moving left" --model demo -o out/demo.mp4 --overwrite

# Threads that spin while they wait make the tests several times slower on a busy machine.
test: lint native-tools
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/pip install -q -c constraints.txt openvino
	$(BIN)/python -m benchmarks

# Here a C++ core that does not compile is an error; in a user's install it is a notice.
$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(shell find csrc -type f)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]" -C cmake.define.ANYREEL_REQUIRE_KERNELS=ON
	touch $@

# The cross compiler and emulators that test other CPUs' code. Without them, those tests are skipped.
native-tools:
	@if command -v apt-get >/dev/null && ! dpkg -s $(NATIVE_PACKAGES) >/dev/null 2>&1; then \
		if [ "$$(id -u)" = 0 ]; then apt-get update -qq && apt-get install -qq -y --no-install-recommends $(NATIVE_PACKAGES); \
		else echo "To test every instruction set: sudo apt-get install $(NATIVE_PACKAGES)"; fi; \
	fi
