PYTHON ?= python3

# A short run that learns in minutes. The script's own defaults are the paper's, and take hours.
QUICK = --exp-name quick --total-timesteps 250k --history-length 1 --exploration-steps 60k \
	--learning-rate 2e-3 --adam-eps 1e-8 --batch-size 128 --train-frequency 16 \
	--target-network-frequency 1k --eval-frequency 25k --eval-steps 10k

.PHONY: run test lint

run: .venv/installed
	@echo "To watch the curves: .venv/bin/tensorboard --logdir runs"
	OMP_NUM_THREADS=1 .venv/bin/python dqn_oni_minatar.py $(QUICK) $(ARGS)
	@echo "To see the curves: .venv/bin/tensorboard --logdir runs"

test: .venv-dev/installed
	@echo "The DrQ-v2 tests render. On Debian or Ubuntu: apt install libegl1 libgl1-mesa-dri"
	.venv-dev/bin/python -m pytest -n auto --maxprocesses 4

lint: .venv-dev/installed
	.venv-dev/bin/ruff check
	.venv-dev/bin/ruff format --check
	.venv-dev/bin/mypy

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -r requirements.txt
	touch $@

.venv-dev/installed: requirements.txt requirements-dev.txt experiments/requirements.txt
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/python -m pip install -r requirements-dev.txt
	touch $@
