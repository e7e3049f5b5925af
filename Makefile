VERSION := $(shell cat .python-version)
BIN := .venv/bin
# uv finds or fetches the Python that .python-version names. Where it is not installed, it goes into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable
# Many tests wait for servers, so three processes keep two cores busy.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile
MISSING = { echo "MCIF needs Python $(VERSION), and could not fetch it: install python$(VERSION) and uv." >&2; exit 1; }

.PHONY: demo test test-slow test-full test-gpu lint benchmark lidc-labels accuracy model lock

demo: .venv/serving
	$(BIN)/mcif demo

test: lint
	npm test
	$(PYTEST) -m 'not slow'

test-slow: .venv/developing
	$(PYTEST) -m slow

test-full: .venv/developing
	$(BIN)/pytest --full --timeout 1800 -rP

test-gpu: .venv/developing
	nvidia-smi --list-gpus
	$(INSTALL) '.[train,dev,gpu]'
	$(BIN)/pytest tests/inference/test_gpu.py -rP

lint: .venv/developing node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers auto
	$(BIN)/lint-imports
	npm run lint
	npm run vendor && git diff --exit-code service/page/lit-html

benchmark: .venv/developing
	$(BIN)/python -m benchmarks.study $(STUDY) $(PARTS) $(addprefix --other ,$(OTHER)) $(addprefix --rounds ,$(ROUNDS))

lidc-labels: .venv/developing
	$(BIN)/python -m benchmarks.lidc_opacities $(DATA)/lidc-chests

BUNDLE := model_core/weights/mcif-compact
accuracy: lidc-labels
	$(BIN)/python -m benchmarks.accuracy $(DATA) $(BUNDLE)

# The second run continues the first, and oversamples its false positives. The third trains the refiner alone.
TRAIN := $(BIN)/torchrun --nproc-per-node 2 -m service train $(addprefix $(DATA)/,lung-ct chest-negatives whole-chests lung-nodules) \
	--share 28 --share 6 --share 40 --share 26 --hold-out whole-chests:1
RUNS := runs
FIRST_STEPS := 14000
SECOND_STEPS := 8000
REFINER_STEPS := 6300
model: lidc-labels
	$(TRAIN) --steps $(FIRST_STEPS) --out $(RUNS)/first
	$(TRAIN) --steps $(SECOND_STEPS) --seed 1 --init $(RUNS)/first --learning-rate 8e-4 --out $(RUNS)/second
	$(BIN)/mcif train $(addprefix $(DATA)/,lidc-chests lung-ct whole-chests chest-negatives lung-nodules) \
		--share 50 --share 17 --share 23 --share 4 --share 6 --hold-out lidc-chests:1 --hold-out whole-chests:1 \
		--init $(RUNS)/second --steps 0 --refiner-steps $(REFINER_STEPS) --out $(RUNS)/bundled
	$(BIN)/mcif export $(RUNS)/bundled --score-threshold 0.81 --smallest-mm 5.5 --out $(BUNDLE)
	$(BIN)/python -m benchmarks.accuracy $(DATA) $(BUNDLE) --record

lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --all-extras --no-header --no-annotate --python $(VERSION) \
		--output-file constraints.txt pyproject.toml

node_modules: package-lock.json
	npm ci
	touch $@

.uv/bin/uv:
	@{ python3 -m venv .uv && .uv/bin/pip install uv; } >/dev/null 2>&1 || $(MISSING)

# A .venv of another Python has no such file, and is replaced.
$(BIN)/python$(VERSION): | $(UV)
	@$(UV) venv --quiet --clear --seed --python $(VERSION) .venv 2>/dev/null || $(MISSING)

.venv/serving: pyproject.toml constraints.txt $(BIN)/python$(VERSION)
	$(INSTALL) . --compile-bytecode
	touch $@

.venv/developing: .venv/serving
	$(INSTALL) '.[train,dev]'
	touch $@
