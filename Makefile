PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS ?= .venv-peers
PHOTOS ?= ../shared/data/imagenet
SPEECH ?= ../shared/data/librispeech
FUZZ_SECONDS ?= 60
VERSIONS ?= locked
RUNNERS := .runners
FRAMEWORKS := .venv-frameworks
PYTHON_313 := .venv-python3.13/bin/python

.PHONY: demo install install-dev peers lint benchmark lock
.PHONY: install-prism install-cluster install-runners images test-runners
.PHONY: install-versions test-versions python-3.13 test-3.13
.PHONY: test test-slow test-catalog test-peers test-frameworks test-container test-install test-manual soak fuzz compare-tfio

demo: install
	$(BIN)/shardwright demo

install: $(VENV)/.installed

install-dev: $(VENV)/.installed-dev

# By default xdist runs the files with the fewest tests last, and those take the longest.
test: install-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

test-slow: install-dev
	$(BIN)/python -m pytest -n 2 -m slow

# Runs the whole suite on Python 3.13, with the locked versions.
test-3.13: python-3.13
	$(MAKE) test PYTHON=$(PYTHON_313) VENV=.venv-3.13

python-3.13: $(PYTHON_313)

# Installs a wheel into a new environment of PYTHON, with the locked, lowest or highest VERSIONS of
# its dependencies. The test tools then take whichever versions fit.
TRIAL = .venv-$(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')-$(VERSIONS)
RESOLVE_locked = -c requirements.txt
RESOLVE_lowest = --resolution lowest-direct
RESOLVE_highest = --resolution highest
UV = $(TRIAL)/bin/python -m uv -q pip
install-versions:
	$(if $(RESOLVE_$(VERSIONS)),,$(error VERSIONS must be locked, lowest or highest))
	$(PYTHON) -m venv --clear $(TRIAL)
	$(TRIAL)/bin/python -m pip install -q uv
	$(UV) compile pyproject.toml $(RESOLVE_$(VERSIONS)) -o $(TRIAL)/versions.txt
	$(UV) install -r $(TRIAL)/versions.txt $(if $(filter locked,$(VERSIONS)),-c requirements-dev.txt) '.[test]'

# Together these use every dependency. They need neither PyTorch nor a browser.
QUICK_TESTS = \
	tests/engine/test_transforms.py \
	$(addprefix tests/formats/test_,array_record.py avro_container.py formats.py) \
	$(addprefix tests/integration/test_,contracts.py dependencies.py install.py) \
	tests/integration/stored/test_releases.py::test_a_new_build_has_the_recorded_splits_and_order \
	tests/integration/stored/test_v1.py \
	$(addprefix tests/media/test_,audio_spans.py codecs.py demuxing.py other_audio.py video.py) \
	$(addprefix tests/media/image/test_,losses.py prepare.py resize.py) \
	tests/runners/test_staging.py \
	$(addprefix tests/sources/table/test_,kinds_of_files.py typed_files.py) \
	$(addprefix tests/storage/test_,archives.py storage.py)
test-versions: install-versions
	$(TRIAL)/bin/python -m pytest -n 2 --dist loadfile $(QUICK_TESTS)

peers: $(PEERS)/.installed

# Needs ffmpeg. WORDS picks builders by name.
test-catalog: install-dev
	$(BIN)/python ../shared/tools/tfds_catalog.py $(WORDS)
	$(BIN)/python ../shared/tools/tfds_catalog.py --read $(WORDS)
	$(BIN)/python ../shared/tools/tfds_catalog.py --convert $(WORDS)

# The tests that need the libraries which `throughput --loaders` compares.
test-peers: install-dev peers
	SHARDWRIGHT_PEER_PYTHON=$(abspath $(PEERS))/bin/python $(BIN)/python -m pytest tests/integration/peers

# Trains on two processes under Accelerate, the Hugging Face Trainer and Lightning.
test-frameworks: $(FRAMEWORKS)/.installed
	.ci/offline $(FRAMEWORKS)/bin/python -m pytest -m frameworks tests/integration/frameworks

# Needs Go, Java 17, Maven and micromamba, and what `images` needs.
test-runners: install-dev install-runners images
	.ci/offline $(BIN)/python -m pytest -m 'runners or prism or container'

install-prism: $(RUNNERS)/prism

# What docs/tutorials/flink.md needs.
install-cluster: $(addprefix $(RUNNERS)/,flink/job-server.jar flink/deps seaweedfs)

install-runners: install-prism install-cluster $(RUNNERS)/boot $(RUNNERS)/spark/job-server.jar

test-container: images
	.ci/offline $(BIN)/python -m pytest -m container

# Builds the images that the tests start. Needs Go, root, buildah, debootstrap and the registries.
images: install-dev $(RUNNERS)/boot $(RUNNERS)/prism
	$(BIN)/python -m tests.support.cloud.images

# Needs git and the package registry. SHARDWRIGHT_INSTALL_PYTHON names another interpreter.
test-install: install-dev
	$(BIN)/python -m pytest -m install

# Runs the examples in the manual of COMMIT against this code. Needs git.
COMMIT ?= 0917ea5
test-manual: install-dev
	$(BIN)/python -m tests.integration.manual $(COMMIT)

soak: install-dev
	$(BIN)/python -m pytest -m soak -s

fuzz: install-dev
	$(BIN)/python -m pip install -q atheris
	$(BIN)/python -m tests.integration.fuzz .fuzz $(FUZZ_SECONDS)

# Runs TensorFlow I/O's Avro reader, in an environment of its own, and compares ours with it.
compare-tfio: install-dev .venv-tfio/.installed
	$(BIN)/python -m tests.readers.tfio_avro.record_original .venv-tfio/bin/python
	TFIO_PYTHON=.venv-tfio/bin/python $(BIN)/python -m pytest tests/readers/tfio_avro/test_original.py

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m tests.support.layers

benchmark: install-dev peers
	.ci/offline $(BIN)/python -m benchmarks.map --photos $(PHOTOS) --speech $(SPEECH) --builders ../shared/workloads --peer-python $(PEERS)/bin/python
	$(BIN)/python -m benchmarks.read --photos $(PHOTOS) --peer-python $(PEERS)/bin/python
	.ci/offline $(BIN)/python -m benchmarks.steps --photos $(PHOTOS)
	$(BIN)/python -m benchmarks.gcs --photos $(PHOTOS)
	$(BIN)/python -m benchmarks.traffic
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.scale --photos $(PHOTOS)
	$(BIN)/python -m benchmarks.update --photos $(PHOTOS)
	$(BIN)/python -m benchmarks.commit
	.ci/offline $(BIN)/python -m benchmarks.adopt --photos $(PHOTOS)
	$(MAKE) install-runners
	.ci/offline $(BIN)/python -m benchmarks.streaming --photos $(PHOTOS) --peer-python $(PEERS)/bin/python
	.ci/offline $(BIN)/python -m benchmarks.runners --photos $(PHOTOS)
	$(BIN)/python -m pip install -q indexed_gzip==1.10.3 rapidgzip==0.16.2
	$(BIN)/python -m benchmarks.plumbing --photos $(PHOTOS)

# Pins the versions anew from pyproject.toml. Needs uv.
LOCK = uv pip compile -q pyproject.toml --universal --python-version 3.11 --no-header --no-annotate
lock:
	$(LOCK) --extra dev -o requirements-dev.txt
	$(LOCK) -c requirements-dev.txt -o requirements.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Shardwright needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(PYTHON_313):
	@if python3.13 -c '' 2>/dev/null; then \
	  python3.13 -m venv $(@:/bin/python=); \
	elif command -v micromamba >/dev/null; then \
	  micromamba create -q -y -p $(abspath $(@:/bin/python=)) --override-channels -c conda-forge python=3.13; \
	else \
	  echo "This needs python3.13 on PATH, or micromamba to install it from conda-forge." >&2; exit 1; \
	fi

$(VENV)/.installed: requirements.txt pyproject.toml setup.py $(wildcard src/shardwright/media/*/native/* src/shardwright/*/native/* src/shardwright/sources/table/native/*) | $(BIN)/python
	$(BIN)/python -m pip install -q --no-deps -r requirements.txt
	$(BIN)/python -m pip install -q --no-deps -e .
	touch $@

# PyTorch is apart from the lock, since what it needs depends on the build that pip finds.
$(VENV)/.installed-dev: requirements-dev.txt $(VENV)/.installed
	$(BIN)/python -m pip install -q --no-deps -r requirements-dev.txt
	$(BIN)/python -m pip install -q torch==2.13.0 torchdata==0.11.0
	touch $@

$(PEERS)/.installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install -q -r $<
	touch $@

# It borrows PyTorch, Shardwright and the test tools from the development environment.
SITE = -c 'import site; print(site.getsitepackages()[0])'
$(FRAMEWORKS)/.installed: tests/integration/frameworks/requirements.txt $(VENV)/.installed-dev
	$(BIN)/python -m venv $(FRAMEWORKS)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(FRAMEWORKS)/bin/python $(SITE))/development.pth"
	$(FRAMEWORKS)/bin/python -m pip install -q -r $<
	touch $@

.venv-tfio/.installed: tests/readers/tfio_avro/original-requirements.txt
	$(PYTHON) -m venv .venv-tfio
	.venv-tfio/bin/python -m pip install -q -r $<
	touch $@

BEAM_VERSION = $(shell sed -n 's/^apache-beam==//p' requirements.txt)
GO_INSTALL = GOBIN=$(abspath $(RUNNERS)) go install

$(RUNNERS)/prism:
	$(GO_INSTALL) github.com/apache/beam/sdks/v2/go/cmd/prism@v$(BEAM_VERSION)

# Without cgo it is static, and so runs in any image.
$(RUNNERS)/boot:
	CGO_ENABLED=0 $(GO_INSTALL) github.com/apache/beam/sdks/v2/python/container@v$(BEAM_VERSION)
	mv $(RUNNERS)/container $@

$(RUNNERS)/%/job-server.jar: tests/integration/runners/pom.xml
	mvn -q -B -f $< -P $* -Dout=$(abspath $(@D)) package

# Flink's scripts and jars, in the minor version of its job server.
$(RUNNERS)/flink/deps: | $(BIN)/python
	$(BIN)/python -m pip install -q --no-deps --target $@ apache-flink==2.1.3 apache-flink-libraries==2.1.3

$(RUNNERS)/seaweedfs:
	micromamba create -q -y -p $(abspath $@) --override-channels -c conda-forge seaweedfs=4.18
