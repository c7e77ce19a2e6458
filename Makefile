# Each target makes .venv first, with the tested versions in constraints.txt.
PYTHON ?= python3
# torch's build, such as cpu or cu126. PyPI's own is for CUDA 13, and is about 3 GB on Linux.
TORCH ?=
TORCH_INDEX ?= https://download.pytorch.org/whl
# For example: make study STUDIES=webnlg
STUDIES ?= samsum fair webnlg headlines pretrained
WEBNLG ?= https://github.com/ThiagoCF05/webnlg
SAMSUM ?= https://arxiv.org/src/1911.12237v2/anc/corpus.7z
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
INSTALL := $(PIP) -c constraints.txt
READY := .venv/made $(if $(TORCH),.venv/torch-$(TORCH))

# The Pythons for which every version in constraints.txt has a build.
PYTHONS := 3.11 to 3.14
CHECK_VERSION := -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14))'
ifneq ($(shell test ! -d .venv/bin || .venv/bin/python $(CHECK_VERSION) && echo good),good)
$(error .venv has no working Python of $(PYTHONS). Delete .venv, and type this again)
endif

.PHONY: demo tour test test-parity test-hub test-long test-slow check-gpu lint bench study

demo: .venv/plots.installed
	$(BIN)/python -m experiments.demo

tour: .venv/tour.installed
	$(BIN)/jupyter lab docs/tour.ipynb

test: .venv/test.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2

test-parity: .venv/test.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 tests/parity

test-hub: .venv/test.installed
	$(BIN)/python -m pytest -m hub

test-long: .venv/test.installed .venv/browser.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 -m long

test-slow: .venv/test.installed
	$(BIN)/python -m pytest -m slow

check-gpu: .venv/test.installed
	@device=$$($(BIN)/python -m bench.card) || exit; \
	failed=0; \
	$(BIN)/python -m pytest tests/parity/test_cuda.py || failed=1; \
	$(BIN)/python -m bench.rehearsal || failed=1; \
	$(BIN)/python -m bench.gpu || failed=1; \
	test $$failed = 0 || { echo "The check has failed."; exit 1; }; \
	case $$device in \
		cuda*) echo "The check has passed.";; \
		*) echo "There is no NVIDIA card here, so no GPU was checked.";; \
	esac

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd .venv/typed && ../bin/mypy --config-file rteafor/pyproject.toml -p rteafor

# For example: make bench FLAGS="--device cuda --model random-bart-large"
bench: .venv/bench.installed
	$(BIN)/python -m bench.speed training $(FLAGS)
	$(BIN)/python -m bench.speed search $(FLAGS)
	$(BIN)/python -m bench.calls

# Trains the studies again, on two cores at once, which takes two days. Type it again to resume.
study: .venv/test.installed $(if $(filter fair webnlg,$(STUDIES)),runs/webnlg-unseen/test.jsonl)
study: $(if $(filter samsum,$(STUDIES)),runs/samsum)
	$(MAKE) -j 2 study-on-core-1 study-on-core-2

study-on-core-%:
	for name in $(STUDIES); do \
		OMP_NUM_THREADS=1 $(BIN)/python -m experiments $$name --out runs/$$name-study || exit; done

runs/webnlg-unseen/test.jsonl: | .venv/test.installed
	test -d runs/webnlg-source || git clone --no-checkout $(WEBNLG) runs/webnlg-source
	git -C runs/webnlg-source checkout 711a8ca37eff -- data/v1.6/en
	$(BIN)/python -m experiments.webnlg runs/webnlg-source

# SAMSum (Gliwa et al., 2019) is under CC BY-NC-ND 4.0, and is for research only.
runs/samsum: | .venv/study.installed
	curl --fail --location --create-dirs --output runs/samsum.7z $(SAMSUM)
	$(BIN)/python -m py7zr x runs/samsum.7z runs/samsum-unpacking
	mv runs/samsum-unpacking $@

# .venv counts as made only once it has pip. A Python without ensurepip leaves half of one behind.
.venv/made:
	@$(PYTHON) $(CHECK_VERSION) || { \
		echo "error: This needs Python $(PYTHONS), which $(PYTHON) is not. Install one, and name it" \
			"as in: make $(MAKECMDGOALS) PYTHON=python3.11" >&2; \
		exit 1; }
	@$(PYTHON) -m venv .venv && $(BIN)/python -m pip --version || { \
		echo "error: $(PYTHON) cannot make a .venv with pip in it. On Debian or Ubuntu, install" \
			"python3-venv. On Colab, use the line under Installing in docs/commands.md." >&2; \
		exit 1; }
	touch $@

# PyTorch's index lacks our versions of the other packages, so those are pinned in the next step.
.venv/torch-%: constraints.txt | .venv/made
	$(PIP) "$$(grep '^torch==' constraints.txt)+$*" --index-url $(TORCH_INDEX)/$*
	rm -f .venv/torch-*
	touch $@

.venv/%.installed: pyproject.toml constraints.txt | $(READY)
	@echo "Installing into .venv. On Linux, torch is a download of about 3 GB, unless you add TORCH=cpu."
	$(INSTALL) -e ".[$*]"
	mkdir -p .venv/typed && ln -sfn ../.. .venv/typed/rteafor
	touch $@
